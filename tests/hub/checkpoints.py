"""Tiny checkpoints with random weights, saved as the libraries save real ones."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from aitune_triton.hub.model_source import model_source
from aitune_triton.hub.request import HubModel
from tests.support.clients import eager_pipeline, import_file

CONTEXT = 192
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}assistant:"
)


def byte_vocabulary():
    return {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}


def save_tokenizer(folder, marks_ends=False, **options):
    """Saves a tokenizer that has a token for each byte. Token 256 ends a text, and 257 pads it."""
    tokenizer = Tokenizer(models.BPE(byte_vocabulary() | {"</s>": 256, "<pad>": 257}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if marks_ends:
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 256)])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>", **options
    )
    wrapped.save_pretrained(folder)


def bert(folder, architecture="BertModel", **settings):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=258, pad_token_id=257, max_position_embeddings=64, initializer_range=0.5, **_SIZES, **settings
    )
    getattr(transformers, architecture)(config).save_pretrained(folder)
    save_tokenizer(folder, marks_ends=True)
    return folder


def sentence_encoder(folder, pooling="pooling_mode_mean_tokens", normalizes=True):
    """Saves an encoder in the older layout of Sentence Transformers, which most checkpoints on the hub have."""
    steps = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if normalizes else {})
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{name}"}
        for place, (path, name) in enumerate(steps.items())
    ]
    bert(folder)
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": False})
    flags = {"pooling_mode_mean_tokens": False, pooling: True}
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": 16, **flags})
    return folder


def llama(folder, has_chat_template=True, **generation):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=258, eos_token_id=256, max_position_embeddings=CONTEXT, initializer_range=0.5, **_SIZES
    )
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    save_tokenizer(folder, chat_template=_CHAT_TEMPLATE if has_chat_template else None)
    return folder


def image_classifier(folder):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, initializer_range=0.5, **_SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    write_json(folder / "preprocessor_config.json", settings)
    return folder


def whisper(folder):
    """Saves a Whisper whose window is one second of sound at 8 kHz."""
    names = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "startofprev", "notimestamps"]
    ids = {name: 256 + place for place, name in enumerate(names)}
    special = {f"<|{name}|>": number for name, number in ids.items()}
    tokenizer = transformers.WhisperTokenizer(vocab=byte_vocabulary() | special, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)[1:]})
    extractor = transformers.WhisperFeatureExtractor(sampling_rate=8000, hop_length=80, chunk_length=1, feature_size=8)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    ends = dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), ids["endoftext"])
    tokens = ends | {"decoder_start_token_id": ids["startoftranscript"]}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=256 + len(names) + 51,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=50,
        max_target_positions=32,
        init_std=0.5,
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **tokens,
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    generation = {
        "max_length": 32,
        "is_multilingual": True,
        "lang_to_id": {f"<|{name}|>": ids[name] for name in ("en", "fr")},
        "task_to_id": {name: ids[name] for name in ("translate", "transcribe")},
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
    }
    write_json(folder / "generation_config.json", tokens | generation)
    return folder


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def generated(folder, **options):
    """Writes the checkpoint's model.py, and gives it as a module and as a pipeline in plain PyTorch."""
    path = folder.with_name(f"{folder.name}.py")
    path.write_text(model_source(HubModel(folder, **options)))
    module = import_file(path)
    pipeline = eager_pipeline(module)
    for sample in module.sample_inputs():
        pipeline(sample)
    return module, pipeline
