"""How the engine of an embedding model, a reranker or a classifier differs from one that generates."""

from dataclasses import replace

from beam_llm.core.options import EngineOptions
from beam_llm.engine.abilities import pooling_length
from beam_llm.engine.command import user_flags
from beam_llm.models import ResolvedModel
from beam_llm.planning.capacity import Capacity


def pooling_capacity(capacity: Capacity, options: EngineOptions, model: ResolvedModel) -> Capacity:
    length = capacity.max_model_len
    if not (options.endpoint or options.max_model_len or "max-model-len" in user_flags(options)):
        length = pooling_length(model, options, length)
    capacity = capacity._replace(max_model_len=length, answer_room=0)
    if _caches_prefixes(model):
        return capacity
    cache = replace(capacity.cache, blocks=0, basis="vLLM caches no prefix for this kind of model")
    return capacity._replace(cache=cache, can_cache=False)


def _caches_prefixes(model: ResolvedModel) -> bool:
    """Only a decoder that pools its last token does. BERT and its kin have no key-value heads."""
    pooling = model.pooling or {"pooling_mode": "lasttoken"}
    pools_last = pooling.get("pooling_mode_lasttoken") or pooling.get("pooling_mode") == "lasttoken"
    return bool(pools_last and "num_key_value_heads" in model.config and model.config.get("is_causal", True))
