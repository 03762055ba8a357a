import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models

from twinpool.proto.errors import StartupError
from twinpool.router.text.vocabulary import Vocabulary


def test_byte_level_tokens_decode_as_the_library_decodes_them():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    vocabulary = Vocabulary(tokenizer)
    expected = tokenizer.decode_batch([[each] for each in range(49152)], skip_special_tokens=False)
    assert [data.decode(errors="replace") for data in vocabulary.token_bytes] == expected


def test_sentencepiece_tokens_keep_their_spaces_and_their_fallback_bytes():
    pieces = ["▁caf", "<0xC3>", "<0xA9>", "▁▁x"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    assert b"".join(Vocabulary(tokenizer).token_bytes).decode() == " café  x"


def test_another_kind_of_decoder_is_refused_by_name():
    tokenizer = Tokenizer(models.WordPiece({"a": 0}))
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(StartupError, match="WordPiece"):
        Vocabulary(tokenizer)
