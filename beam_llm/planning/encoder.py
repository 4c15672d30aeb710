from beam_llm.engine.encoder import Encoder, find_model

__all__ = ["Encoder", "find_model"]
