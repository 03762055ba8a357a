import json

from tests.rigs.tiny_tokenizer import EOS, EOT, NUM_TOKEN_IDS
from twinpool.proto.sampling import SamplingParams
from twinpool.proto.settings import RouterSettings
from twinpool.router.openai.bodies import CompletionBody
from twinpool.router.openai.intake import Intake
from twinpool.router.text.tokenizer import Tokenizer

PASSED_ON = {
    "max_tokens": 9,
    "min_tokens": 2,
    "temperature": 0.5,
    "top_k": 7,
    "top_p": 0.8,
    "min_p": 0.1,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": -0.4,
    "seed": 11,
    "logprobs": 3,
}


def test_every_field_reaches_the_worker(tiny_checkpoint):
    fields = {"logit_bias": {"5": 2}, "stop_token_ids": [6], "priority": -3, "cache_salt": "s"}
    body = CompletionBody.parse(json.dumps({"prompt": [1], **PASSED_ON, **fields}).encode())
    intake = Intake(RouterSettings(tiny_checkpoint, "m", 512), Tokenizer(tiny_checkpoint), 512)
    [[choice]] = intake.choices(body, arrival_s=10)
    request = choice.to_wire(1, now=12)
    assert (request.priority, request.cache_salt, request.waited_s) == (-3, "s", 2)
    assert SamplingParams.from_wire(request.sampling) == SamplingParams(
        **PASSED_ON, logit_bias={5: 2}, stop_token_ids=(6, EOS, EOT), num_token_ids=NUM_TOKEN_IDS
    )
