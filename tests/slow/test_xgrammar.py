"""What is sent for a schema passes vLLM's own checks, and compiles in the engine's xgrammar."""

import json
import subprocess
from contextlib import suppress

from beam_llm import ConfigurationError
from beam_llm.schemas import compile_schema
from tests.schemas import documents
from tests.support.engines import USERS_HOME

COMPILE = """
import json, sys, xgrammar
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

outcomes = []
for schema in json.load(sys.stdin):
    try:
        assert not has_xgrammar_unsupported_json_features(json.loads(schema)), "vLLM refuses it"
        xgrammar.Grammar.from_json_schema(schema, any_whitespace=False)
        outcomes.append(None)
    except Exception as error:
        outcomes.append(str(error))
print(json.dumps(outcomes))
"""


def test_every_constraint_compiles():
    sent = set()
    for make, count in ((documents.valid, 500), (documents.damaged, 3000)):
        for seed in range(count):
            with suppress(ConfigurationError):
                form = compile_schema(make(seed)[0]).constraint_forms()[0]
                sent.add(json.dumps(form["response_format"]["json_schema"]["schema"]))
    schemas = [json.dumps({"type": "string", "pattern": "^[^\n]$"}), *sorted(sent)]
    command = [USERS_HOME / "engine" / "bin" / "python", "-I", "-c", COMPILE]
    done = subprocess.run(command, input=json.dumps(schemas), stdout=subprocess.PIPE, text=True, check=True)
    control, *outcomes = json.loads(done.stdout.splitlines()[-1])

    assert "newline" in control
    assert len(outcomes) > 500
    assert [(schema, why) for schema, why in zip(schemas[1:], outcomes, strict=True) if why] == []
