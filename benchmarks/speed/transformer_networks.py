"""Models of the transformers library, made from their configurations with seeded weights."""

from torch import nn

from benchmarks.speed.networks import settle


class Outputs(nn.Module):
    """Gives the outputs of those names as plain tensors."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, x):
        found = self.model(x)
        return tuple(found[name] for name in self.names)


def bert_base():
    from transformers import BertConfig, BertModel

    return Outputs(BertModel(BertConfig(), add_pooling_layer=False), "last_hidden_state")


def dinov2_small():
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    return Outputs(Dinov2Model(config), "last_hidden_state")


def whisper_tiny_encoder():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(d_model=384, encoder_layers=4, encoder_attention_heads=6, encoder_ffn_dim=1536)
    return Outputs(WhisperEncoder(config), "last_hidden_state")


def detr():
    """Its batch norms are frozen, so the backbone takes the weights of a settled ResNet-50."""
    import timm
    from transformers import DetrConfig, DetrForObjectDetection, TimmBackboneConfig

    backbone = TimmBackboneConfig(
        backbone="resnet50", out_indices=[1, 2, 3, 4], use_pretrained_backbone=False
    )
    model = DetrForObjectDetection(DetrConfig(backbone_config=backbone, num_labels=91))
    resnet = next(module for module in model.modules() if hasattr(module, "layer4"))
    resnet.load_state_dict(settle(timm.create_model("resnet50")).state_dict(), strict=False)
    return Outputs(model, "logits", "pred_boxes")
