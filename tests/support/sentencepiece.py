"""A SentencePiece tokenizer, trained as Llama 2's and Gemma's were, and its keys in a GGUF file."""

import io
from pydoc_data.topics import topics

from gguf import TokenType
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

CONTROLS = ["<start_of_turn>", "<end_of_turn>"]


def trained(size, space_prefix, user_defined=()):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(topics[name] for name in sorted(topics)[:20]).splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        control_symbols=CONTROLS,
        user_defined_symbols=list(user_defined),
        num_threads=1,
        minloglevel=2,
    )
    return SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_keys(processor, space_prefix, user_defined=()):
    def token_type(token):
        kinds = {
            TokenType.UNKNOWN: processor.is_unknown(token),
            TokenType.CONTROL: processor.is_control(token),
            TokenType.BYTE: processor.is_byte(token),
            TokenType.USER_DEFINED: processor.id_to_piece(token) in user_defined,
        }
        return int(next((kind for kind, holds in kinds.items() if holds), TokenType.NORMAL))

    tokens = list(range(len(processor)))
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": processor.id_to_piece(tokens),
        "tokenizer.ggml.scores": processor.get_score(tokens),
        "tokenizer.ggml.token_type": list(map(token_type, tokens)),
        "tokenizer.ggml.bos_token_id": processor.bos_id(),
        "tokenizer.ggml.eos_token_id": processor.eos_id(),
        "tokenizer.ggml.add_space_prefix": space_prefix,
    }
