"""Builds models from a config. The modules that it assembles take plain arguments."""

from functools import partial

from glc.config import Config
from glc.config.validation import find_model_issues, raise_config_issues
from glc.errors import GlcError
from glc.models.action import ActionNetwork
from glc.models.fusions import build_fusion
from glc.models.gaze import Decoder, Encoder, GazeNetwork
from glc.models.glc_live import CausalHead, LiveNetwork
from glc.models.interface import (
    MODELS,
    GazeModel,
    VideoModel,
    check_takes_inputs,
    get_model_args,
    register_model,
)
from glc.models.mvit import MViT
from glc.models.timm_backbone import TimmBackbone
from glc.models.tokens import SPATIAL_STRIDE, TEMPORAL_STRIDE, UNIT_STRIDE


def build_model(cfg: Config) -> VideoModel:
    """Return the model that MODEL.MODEL_NAME selects, with randomly initialized weights.

    Args:
        cfg: The config, which the model keeps as `model.cfg`.
    """
    raise_config_issues(find_model_issues(cfg))
    model = MODELS[cfg.MODEL.MODEL_NAME](cfg)
    if not isinstance(model, VideoModel) or isinstance(model, GazeModel) != (cfg.TASK == "gaze"):
        raise GlcError(
            f"MODEL.MODEL_NAME {cfg.MODEL.MODEL_NAME} is not a model for TASK {cfg.TASK}. A gaze "
            "model must subclass glc.GazeModel, and an action model glc.models.action.ActionModel."
        )
    check_takes_inputs(model, cfg.DATA.INPUTS)
    model.cfg = cfg
    if cfg.MODEL.ACT_CHECKPOINT:
        model.set_grad_checkpointing()
    return model


def build_mvit(cfg: Config) -> MViT:
    """Return the MViT backbone that the MVIT section describes."""
    return MViT(
        input_shape=(cfg.DATA.NUM_FRAMES, cfg.DATA.TEST_CROP_SIZE, cfg.DATA.TEST_CROP_SIZE),
        width=cfg.MVIT.EMBED_DIM,
        heads=cfg.MVIT.NUM_HEADS,
        depths=cfg.MVIT.STAGE_DEPTHS,
        kv_stride=cfg.MVIT.KV_STRIDE,
        mlp_ratio=cfg.MVIT.MLP_RATIO,
        drop_path=cfg.MVIT.DROPPATH_RATE,
        class_token=cfg.MVIT.CLS_EMBED_ON,
        global_embed=cfg.MVIT.GLOBAL_EMBED,
    )


def build_encoder(cfg: Config, backbone: MViT) -> Encoder:
    """Return `backbone` followed by the fusion module that MVIT.FUSION selects."""
    width = backbone.widths[-1]
    fusion = build_fusion(
        "MVIT.FUSION",
        cfg.MVIT.FUSION,
        width,
        backbone.heads[-1],
        hidden_width=int(width * cfg.MVIT.MLP_RATIO),
        q_stride=UNIT_STRIDE,
        kv_stride=UNIT_STRIDE,
        drop_path=cfg.MVIT.FUSION_DROPPATH_RATE,
    )
    return Encoder(backbone, fusion, width)


@register_model("glc")
def build_gaze_network(cfg: Config) -> GazeNetwork:
    """Return the paper's gaze network, or one of its ablations."""
    get_model_args(cfg, GazeNetwork)  # rejects any MODEL.ARGS
    backbone = build_mvit(cfg)
    encoder = build_encoder(cfg, backbone)
    decoder = Decoder(
        width=encoder.out_width,
        out_widths=backbone.widths[::-1],
        heads=cfg.MVIT.DECODER_HEADS,
        # Undo each stage's spatial pooling, and then the patch embedding's temporal stride.
        strides=[SPATIAL_STRIDE] * (len(backbone.widths) - 1) + [TEMPORAL_STRIDE],
        kv_strides=[2 * stride for stride in backbone.kv_strides[::-1]],
        mlp_ratio=cfg.MVIT.MLP_RATIO,
    )
    return GazeNetwork(encoder, decoder, cfg.MODEL.TEMPERATURE)


@register_model("glc_action")
def build_action_network(cfg: Config) -> ActionNetwork:
    """Return the paper's encoder with an action classifier."""
    get_model_args(cfg, ActionNetwork)  # rejects any MODEL.ARGS
    return ActionNetwork(
        build_encoder(cfg, build_mvit(cfg)),
        class_count=cfg.MODEL.NUM_CLASSES,
        dropout=cfg.MODEL.DROPOUT_RATE,
        class_token=cfg.MVIT.CLS_EMBED_ON,
    )


@register_model("glc_live")
def build_live_network(cfg: Config) -> LiveNetwork:
    """Return GLC Live, as the BACKBONE and LIVE sections describe it."""
    get_model_args(cfg, LiveNetwork)  # rejects any MODEL.ARGS
    backbone = TimmBackbone(
        name=cfg.BACKBONE.NAME,
        size=cfg.DATA.TEST_CROP_SIZE,
        tuning=cfg.BACKBONE.TUNING,
        lora_rank=cfg.BACKBONE.LORA_RANK if cfg.BACKBONE.TUNING == "lora" else 0,
        timm_args=cfg.BACKBONE.ARGS,
        center_size=cfg.BACKBONE.CENTER_SIZE,
    )
    head = CausalHead(
        backbone_width=backbone.width,
        grid=backbone.grid,
        width=cfg.LIVE.WIDTH,
        heads=cfg.LIVE.HEADS,
        temporal=cfg.LIVE.TEMPORAL,
        global_token=cfg.LIVE.GLOBAL_TOKEN,
        build_fusion=partial(build_fusion, "LIVE.FUSION", cfg.LIVE.FUSION),
        dropout=cfg.LIVE.DROPOUT_RATE,
    )
    return LiveNetwork(backbone, head, cfg.LIVE.DISTILLATION)
