"""Makes one of Transformers' architectures tiny. It is copied beside each task."""

import torch
import transformers

_SIZES = {
    32: "hidden_size d_model n_embd embedding_size dim word_embed_proj_dim pooler_hidden_size image_size "
    "moe_intermediate_size shared_expert_intermediate_size intra_bottleneck_size true_hidden_size",
    2: "num_key_value_heads num_experts_per_tok window_size num_conv_pos_embedding_groups eos_token_id",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads rotary_dim "
    "num_experts num_local_experts",
    8: "head_dim d_kv patch_size",
    12: "sliding_window",
    16: "embed_dim num_conv_pos_embeddings",
    64: "intermediate_size hidden_dim ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim",
    99: "vocab_size decoder_vocab_size",
    256: "max_position_embeddings n_positions",
    1: "pad_token_id",
    0: "bos_token_id decoder_start_token_id",
}
_LAYERS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
_STAGED = {"depths": [1, 1], "num_heads": [2, 2], "hidden_sizes": [16, 32], "num_stages": 2, "patch_size": 4}


def tiny_model(auto_class, architecture):
    defaults = vars(transformers.AutoConfig.for_model(architecture))
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(_LAYERS.split(), 1)
    if "conv_dim" in defaults:
        sizes["conv_dim"] = [16] * len(defaults["conv_dim"])
    if "depths" in defaults:  # These work out their width and their number of layers themselves.
        sizes = {name: size for name, size in sizes.items() if name not in ("hidden_size", "num_layers")} | _STAGED
    if isinstance(defaults.get("image_size"), list | tuple):
        sizes["image_size"] = [32, 32]
    if "num_groups" in defaults:
        sizes["num_groups"] = 2
    known = {name: size for name, size in sizes.items() if name in defaults}
    known |= {"decoder_start_token_id": 0} if defaults.get("is_encoder_decoder") else {}
    return auto_class.from_config(transformers.AutoConfig.for_model(architecture, **known)).eval()


def token_samples(pads_left):
    samples = []
    for rows, length in ((1, 6), (2, 10), (3, 19)):
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[1:, :3] = 0
        samples.append({"ids": torch.randint(3, 99, (rows, length)), "mask": mask if pads_left else mask.flip(1)})
    return samples
