"""The architectures, by the file in `tasks/` that serves them."""

ARCHITECTURES = {
    "encode": """
        albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie esm fnet
        layoutlm megatron-bert mobilebert modernbert mpnet nystromformer rembert roberta roformer squeezebert
        xlm-roberta
    """,
    "generate": """
        bloom cohere falcon gemma2 gpt2 gpt_bigcode gpt_neox gptj granite llama mamba mistral mixtral olmo2 opt phi
        qwen2 qwen3 qwen3_moe stablelm starcoder2
    """,
    "seq2seq": "bart m2m_100 marian mt5 pegasus t5",
    "image": """
        beit bit clip_vision_model convnext convnextv2 data2vec-vision deit dinov2 focalnet ijepa mobilenet_v1
        mobilenet_v2 regnet resnet siglip_vision_model swin swinv2 vit vit_msn yolos
    """,
    "audio": "data2vec-audio hubert sew unispeech wav2vec2 wavlm",
    "timm": """
        convnext_atto edgenext_xx_small ghostnet_050 lcnet_035 mnasnet_small mobilenetv3_small_050 regnetx_002
        repghostnet_050 resnet10t test_byobnet test_convnext test_efficientnet test_efficientnet_gn test_mambaout
        test_nfnet test_resnet test_vit test_vit3
    """,
    "diffusion": "AutoencoderKL AutoencoderTiny DiTTransformer2DModel UNet2DConditionModel UNet2DModel VQModel",
}
