"""TextNAS: a sentence classifier of convolutions, pooling, GRUs and attention, computed on real tokens only.

Wang et al., AAAI 2020, arXiv:1912.10729; "upstream" is the example in Microsoft NNI, which pads every text to full
length. The results are the same, batch-norm statistics included. The architecture search is not part of this script.

The data is a table or JSON Lines file of texts and labels, lines that start with their label, or sentiment trees.

  python train_textnas.py                            # a demo on generated reviews
  python train_textnas.py --train_data reviews.csv   # the same command resumes a stopped run
  python train_textnas.py --predict new.txt
"""

import copy
import itertools
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, cli, folder, ranks, rates, sentences
from common.errors import InputError
from common.hardware import CPU, Hardware
from common.kernels.dropout import dropout
from common.kernels.linear import LargeLinear
from common.kernels.ragged import AveragePool, Layout, MaxPool, Norm, attend, convolve, summed_gru
from common.order import Shuffled
from common.run import Run
from common.tables import serving
from common.upstream import nni

TRAINER = "train_textnas"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "max_input_length": "auto",  # size_to_data settles each "auto"
    "min_count": "auto",
    "vocabulary_from": "train",
    "lowercase": True,
    "subwords": True,
    "distinct": True,
    "graded": True,
    "built_in": "compact",
    "child_num_layers": 3,
    "child_out_filters": 96,
    "embedding_size": 128,
    "init_range": 0.03,
    "cosine": 10.0,
    "padding_in_norm": False,
    "word_dropout": 0.2,
    "embed_keep_prob": 0.5,
    "num_epochs": "auto",
    "batch_size": "auto",
    "eval_batch_size": 256,
    "child_lr_max": 0.004,
    "child_lr_min": 0.0005,
    "child_lr_T_0": "auto",
    "adam_eps": 1e-8,
    "child_l2_reg": 0.0,
    "average_epochs": 1.0,
    "evals_per_epoch": "auto",
    "best_by": "loss",
    "patience": "auto",
    "log_every": 0,
    "blend": True,
    "tf32": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"num_epochs": 6, "distinct": False},
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "output", "seed": 1234},
    # The SST-2 recipe. Upstream sets a bound on the gradients, but never applies it.
    "paper": {"is_binary": True, "child_l2_reg": 1e-6, "child_lr_min": 5e-6, "child_grad_bound": 0.0, "seed": 1234},
}
MAX_TOKENS = 4096
MAX_WORDS = 50_000


def build_parser() -> nni.Parser:
    parser = nni.Parser(TRAINER, __doc__, PRESETS)
    add = parser.group("model", affects="model")  # so --predict refuses a value other than the trained one
    add("--child_out_filters", type=cli.positive, default=256, help="The width of the layers, a multiple of 4.")
    add("--embedding_size", type=cli.positive, default=300, help="The word vectors' width, unless a file gives them.")
    add("--output_type", choices=["avg", "max"], default="avg", help="How a text's tokens are pooled at the end.")
    add(
        "--cosine",
        type=cli.factor,
        default=0.0,
        help="Make the last layer's products cosines, times X. 0 means do not.",
    )
    add = parser.group("model")
    add(
        "--built_in",
        choices=list(BUILT_IN),
        default="published",
        help="The network, unless --child_fixed_arc gives it.",
    )
    add("--child_num_layers", type=cli.positive, default=24, help="Use the first N layers of the built-in network.")
    add("--init_range", type=cli.factor, default=0.25, help="Random word vectors start between -X and X.")
    add("--padding_in_norm", **cli.ON, help="Make batch norm count padding up to --max_input_length, as upstream does.")
    add("--word_dropout", type=cli.fraction, default=0.0, help="The share of training words that are made unknown.")
    add("--embed_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps of the word vectors.")
    add("--cnn_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps after a convolution.")
    add("--lstm_out_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps after a GRU.")
    add("--attention_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps of attention weights.")
    add("--final_output_keep_prob", type=cli.share, default=1.0, help="The share that dropout keeps after pooling.")

    add = parser.group("training")
    add("--num_epochs", type=cli.positive, default=10, help="The number of passes over the data.")
    add("--best_by", choices=["accuracy", "loss"], default="accuracy", help="The score that chooses the best model.")
    add("--patience", type=cli.count, default=0, help="Stop after N epochs with no better model. 0 means never.")
    add("--batch_size", type=cli.positive, default=128, help="The number of texts in a step, over all devices.")
    add("--child_lr_max", type=cli.factor, default=0.002, help="The learning rate as each cosine cycle starts.")
    add("--child_lr_min", type=cli.factor, default=0.001, help="The learning rate that a cycle falls towards.")
    add("--child_lr_T_0", type=cli.positive, default=10, help="The number of epochs in the first cycle.")
    add("--child_lr_T_mul", type=cli.positive, default=2, help="Each cycle is N times as long as the one before.")
    add("--adam_eps", type=cli.share, default=1e-3, help="The epsilon of the Adam optimizer.")
    add("--child_l2_reg", type=cli.factor, default=3e-6, help="The weight of the L2 penalty.")
    add("--child_grad_bound", type=cli.factor, default=5.0, help="Clip each gradient to this norm. 0 means never.")
    add(
        "--average_epochs",
        type=cli.factor,
        default=0.0,
        help="Validate and keep a moving average of the weights over this many epochs. 0 means no average.",
    )
    add("--eval_every_epochs", type=cli.positive, default=1, help="Validate in every N-th epoch, and in the last.")
    add("--evals_per_epoch", type=cli.positive, default=1, help="The number of validations in each such epoch.")

    sentences.add_flags(parser)
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.resolve(argv)
    if args.child_out_filters * args.child_out_filters_scale % HEADS:
        parser.error(f"--child_out_filters must be a multiple of {HEADS}, the number of attention heads")
    if args.max_input_length != "auto" and args.max_input_length > MAX_TOKENS:
        parser.error(f"--max_input_length is limited to {MAX_TOKENS}")
    if args.child_num_layers > len(BUILT_IN[args.built_in]) and "built_in" not in args.typed:
        args.built_in = "published"
    layers = BUILT_IN[args.built_in]
    is_unfit = args.child_num_layers > len(layers) or (args.multi_path is False and layers is PUBLISHED)
    if is_unfit and not args.child_fixed_arc:
        parser.error(f"the {args.built_in} network has {len(layers)} multi-path layers; see --child_fixed_arc")
    return args


def size_to_data(args: Namespace, corpus: sentences.Corpus, vector_width: int | None) -> None:
    """Settle the flags that a preset leaves at `auto`. Nothing changes one after this.

    Training takes about 6 million tokens, in 3 to 8 epochs. `vector_width` is that of any given word vectors.
    """
    if vector_width and "embedding_size" in args.typed and args.embedding_size != vector_width:
        raise InputError(f"--embedding_size is {args.embedding_size}, but the file's is {vector_width}; drop the flag")
    args.embedding_size = vector_width or args.embedding_size
    long_text = np.quantile(corpus.train.lengths, 0.99)
    cli.settle(args, max_input_length=int(np.clip(1.5 * long_text, 64, 400)))
    texts = corpus.training_texts(args)
    uses = sorted(texts.word_counts().values(), reverse=True)
    cli.settle(args, min_count=uses[MAX_WORDS] + 1 if len(uses) > MAX_WORDS else 1)

    lengths = texts.lengths.clip(max=args.max_input_length)
    batch_size = min(len(lengths) / 100, 2500 / lengths.mean())  # for 100 steps an epoch, of at most 2,500 tokens
    cli.settle(args, batch_size=int(np.clip(batch_size, 16, 256)))
    per_epoch = math.ceil(len(lengths) / args.batch_size)
    most_epochs = int(np.clip(600 / per_epoch, 8, 40))  # a tiny set needs its steps too
    epochs = int(np.clip(round(6e6 / lengths.sum()), 3, most_epochs))
    epochs = max(1, math.ceil(epochs * corpus.new_share))  # so a night's cost follows its new texts
    validations = int(np.clip(per_epoch // 50, 1, 3))
    patience = min(math.ceil(90 / per_epoch), 3)
    cli.settle(args, num_epochs=epochs, evals_per_epoch=validations, patience=patience)
    cli.settle(args, child_lr_T_0=args.num_epochs)


# ---------------------------------------------------------------------------------------------------------- model
# B texts, T real tokens in the batch, C channels, G pieces of a token: its word, and then any n-grams.
# Every activation is (T, C), text after text. A Layout knows which text each token belongs to.

HEADS = 4
CONVOLUTION_WIDTHS = {0: 1, 1: 3, 2: 5, 3: 7}  # by operation
AVERAGE_POOL, MAX_POOL, GRU, ATTENTION = range(4, 8)

# For each layer: the number of its operation, the layer that it reads, and the layers that are added to its output.
# The first layer reads the stem, which is written as -1.
Architecture = Sequence[tuple[int, int, Sequence[int]]]
PUBLISHED: Architecture = [
    (5, -1, []),
    (7, 0, []),
    (3, 0, []),
    (6, 2, [1, 2]),
    (1, 2, [1]),
    (1, 4, [2, 4]),
    (0, 5, [2, 3, 4, 5]),
    (6, 2, [1, 2]),
    (5, 4, [1, 3, 4, 6, 7]),
    (5, 6, [5, 7, 8]),
    (7, 5, [0, 1, 4, 7, 8]),
    (4, 6, [0, 3, 4, 5, 6]),
    (1, 10, [0, 1, 3, 5, 8]),
    (2, 11, [0, 1, 6, 9, 10, 12]),
    (0, 12, [2, 6, 7, 8, 10, 11]),
    (3, 14, [0, 6, 10, 11, 14]),
    (2, 14, [9, 10, 12, 14]),
    (4, 16, [1, 2, 3, 4, 7, 9, 14]),
    (3, 15, [5, 13, 14, 15, 17]),
    (3, 16, [3, 10, 14]),
    (5, 16, [0, 1, 10, 11, 14, 15, 16, 17]),
    (7, 16, [1, 2, 3, 7, 9, 10, 11, 12, 14]),
    (7, 21, [2, 3, 4, 5, 7, 9, 10, 15, 21]),
    (3, 21, [0, 3, 7, 12, 16]),
]
COMPACT: Architecture = [
    (0, -1, []),
    (1, 0, [0]),
    (6, 1, [1]),
]
BUILT_IN = {"published": PUBLISHED, "compact": COMPACT}


def choose_architecture(args: Namespace) -> Architecture:
    if args.child_fixed_arc:
        return nni.read_architecture(args)
    return BUILT_IN[args.built_in][: args.child_num_layers]


def with_xavier(layer: Any) -> Any:
    """A linear layer or a convolution, with upstream's starting weights."""
    nn.init.xavier_uniform_(layer.weight)
    return layer


class Convolution(nn.Module):
    def __init__(self, inputs: int, channels: int, width: int, drop_prob: float) -> None:
        super().__init__()
        self.conv = with_xavier(nn.Conv1d(inputs, channels, width))
        self.bn = Norm(channels)
        self.drop_prob = drop_prob

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        x = convolve(self.conv, x, layout)
        x, _ = self.bn(x, layout)
        return dropout(x.relu(), self.drop_prob, self.training)


class Recurrent(nn.Module):
    def __init__(self, channels: int, drop_prob: float) -> None:
        super().__init__()
        self.bid_rnn = nn.GRU(channels, channels, bidirectional=True)
        self.drop_prob = drop_prob

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        x = summed_gru(self.bid_rnn, x, layout)
        return dropout(x, self.drop_prob, self.training)


class Attention(nn.Module):
    def __init__(self, channels: int, drop_prob: float) -> None:
        super().__init__()
        self.linear_q = with_xavier(LargeLinear(channels, channels))
        self.linear_k = with_xavier(LargeLinear(channels, channels))
        self.linear_v = with_xavier(LargeLinear(channels, channels))
        self.bn = Norm(channels)
        self.drop_prob = drop_prob

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The tokens, and the value that the batch norm has given the padding."""
        projections = [self.linear_q(x), self.linear_k(x), self.linear_v(x)]
        qkv = torch.cat(projections, 1).relu_()  # (T, 3 C)
        x = attend(qkv, layout, HEADS, self.drop_prob if self.training else 0.0)
        return self.bn(x, layout)


def build_operation(operation: int, channels: int, args: Namespace) -> nn.Module:
    if operation in CONVOLUTION_WIDTHS:
        return Convolution(channels, channels, CONVOLUTION_WIDTHS[operation], 1 - args.cnn_keep_prob)
    if operation == GRU:
        return Recurrent(channels, 1 - args.lstm_out_keep_prob)
    if operation == ATTENTION:
        return Attention(channels, 1 - args.attention_keep_prob)
    return MaxPool() if operation == MAX_POOL else AveragePool()


class Layer(nn.Module):
    """An operation, plus the outputs of some earlier layers, and then batch norm."""

    def __init__(self, operation: int, channels: int, args: Namespace) -> None:
        super().__init__()
        self.op = build_operation(operation, channels, args)
        self.bn = Norm(channels)
        self.is_mask = args.is_mask

    def forward(self, x: Tensor, skips: Sequence[Tensor], layout: Layout) -> Tensor:
        x = self.op(x, layout)
        padding_value: Tensor | float = 0.0
        if isinstance(self.op, Attention):  # it ends in a batch norm, which moves the padding away from 0
            x, padding_value = x
        x, _ = self.bn(sum(skips, x), layout, 0.0 if self.is_mask else padding_value)
        return x


class TextNAS(nn.Module):
    """Upstream's network, with its parameter names. `vector_size` is the width of a pretrained encoder, if any."""

    def __init__(
        self, args: Namespace, words: int, classes: int, architecture: Architecture, vector_size: int = 0
    ) -> None:
        super().__init__()
        self.args = args
        self.architecture = architecture
        channels = args.child_out_filters * args.child_out_filters_scale
        self.embedding = nn.Embedding(words, args.embedding_size, sentences.PAD)
        nn.init.uniform_(self.embedding.weight[sentences.UNKNOWN :], -args.init_range, args.init_range)
        self.init_conv = Convolution(args.embedding_size + vector_size, channels, 1, 1 - args.cnn_keep_prob)
        self.layers = nn.ModuleList(Layer(operation, channels, args) for operation, _, _ in architecture)
        depth = len(architecture)
        self.linear_combine = nn.ParameterDict({"w": torch.full((depth, 1, 1, 1), 1 / depth)})
        self.linear_out = with_xavier(nn.Linear(channels, classes))

    def forward(self, ids: Tensor, vectors: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
        """(B, longest) words, or (B, longest, G) words and n-grams, filled up with PAD -> (B, classes) logits.

        `vectors` are (B, longest, vector_size). The padding is dropped in here, after DataParallel has split the rows.
        Given the texts' `lengths` (B,) on the CPU, it need not wait for a GPU to count them.
        """
        args = self.args
        ids = torch.atleast_3d(ids)
        if lengths is None:
            lengths = (ids[..., 0] != sentences.PAD).sum(1)
        layout = Layout(lengths, args.max_input_length, args.padding_in_norm, ids.device)
        x = self.embed(ids[layout.text, layout.place].long())
        if vectors is not None:
            x = torch.cat([x, vectors[layout.text, layout.place].to(x)], 1)
        x = dropout(x, 1 - args.embed_keep_prob, self.training)
        x = self.init_conv(x, layout)  # the stem, (T, C)
        outputs: list[Tensor] = []
        for layer, (_, source, skips) in zip(self.layers, self.architecture, strict=True):
            if outputs:  # the first layer reads the stem
                x = outputs[source]
            outputs.append(layer(x, [outputs[skip] for skip in skips], layout))
        shares = self.linear_combine["w"].flatten().softmax(0).to(outputs[0])
        first, *others = map(torch.mul, shares, outputs)
        pooled = self.pool(sum(others, first), layout)  # (B, C), from a learned average of all layers' outputs
        pooled = dropout(pooled, 1 - args.final_output_keep_prob, self.training)
        if not args.cosine:
            return self.linear_out(pooled)
        directions = F.normalize(self.linear_out.weight)  # bounded logits keep it from growing too sure of few texts
        return F.linear(args.cosine * F.normalize(pooled), directions, self.linear_out.bias)

    def embed(self, pieces: Tensor) -> Tensor:
        """(T, G) -> (T, embedding_size): a word's vector, plus the sum of its n n-grams' over the root of n."""
        if self.training and self.args.word_dropout:  # the n-grams stay, as they do for a word that is really unknown
            dropped = torch.rand(len(pieces), device=pieces.device) < self.args.word_dropout
            pieces[:, 0].masked_fill_(dropped, sentences.UNKNOWN)
        table = self.embedding.weight
        ngrams = (pieces[:, 1:] != sentences.PAD).sum(1, keepdim=True)  # (T, 1)
        weights = ngrams.clamp(min=1).rsqrt().repeat(1, pieces.shape[1]).to(table)  # (T, G)
        weights[:, 0] = 1
        return F.embedding_bag(pieces, table, mode="sum", per_sample_weights=weights, padding_idx=sentences.PAD)

    def pool(self, x: Tensor, layout: Layout) -> Tensor:
        """(T, C) -> (B, C): the mean or the maximum over each text's tokens."""
        pooled = x.new_zeros(len(layout.lengths), x.shape[1])
        if self.args.output_type == "avg":
            return pooled.index_add_(0, layout.text, x) / layout.lengths[:, None]
        texts = layout.text[:, None].expand_as(x)
        return pooled.scatter_reduce(0, texts, x, "amax", include_self=False)


def build_model(args: Namespace, encoders: sentences.Encoders) -> TextNAS:
    vector_size = encoders["pretrained"]["width"] if "pretrained" in encoders else 0
    return TextNAS(args, len(encoders["vocabulary"]), len(encoders["classes"]), encoders["architecture"], vector_size)


def start_from(start: Mapping[str, Any], model: TextNAS, encoders: sentences.Encoders) -> None:
    """The embedding's rows are matched by word, and the output's by class. Upstream's files have no names for them."""
    ids = {}
    if before := start.get("encoders"):
        ids["embedding.weight"] = encoders["vocabulary"], before["vocabulary"]
        ids["linear_out.weight"] = ids["linear_out.bias"] = encoders["classes"], before["classes"]
    checkpoint.copy_weights(model, start["model"], ids)


def load_word_vectors(model: TextNAS, args: Namespace, encoders: sentences.Encoders) -> None:
    rows = sentences.vocabulary_rows(encoders["vocabulary"])
    for row, vector in sentences.read_vectors(Path(args.embedding_path), rows, args.lowercase).items():
        model.embedding.weight.data[row] = vector


# ----------------------------------------------------------------------------------------------------------- step

AVERAGE_EVERY = 4  # steps


def build_optimizer(model: TextNAS, args: Namespace) -> Optimizer:
    return torch.optim.Adam(model.parameters(), eps=args.adam_eps, weight_decay=args.child_l2_reg, fused=True)


def learning_rate(args: Namespace, epoch: int) -> float:
    span = args.child_lr_max - args.child_lr_min
    return args.child_lr_min + span * rates.cosine_restarts(epoch, args.child_lr_T_0, args.child_lr_T_mul)


def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Summed over the texts. Both are (B, classes). The targets are 0 or 1, except under --graded."""
    return F.cross_entropy(logits, targets, reduction="sum")


def clip_each(parameters: Iterable[Tensor], bound: float) -> Tensor:
    """Limit the norm of each gradient by itself, unless `bound` is 0. Returns their joint norm from before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norms = torch.stack([gradient.norm() for gradient in gradients])
    if bound:
        factors = (bound / (norms + 1e-6)).clamp(max=1)
        for gradient, factor in zip(gradients, factors, strict=True):
            if not factor.is_cpu or factor < 1:  # to look at a GPU's factor would be to wait for it
                gradient.mul_(factor)
    return norms.norm()


def train_step(
    model: TextNAS, optimizer: Optimizer, batch: Mapping[str, Tensor], args: Namespace, hardware: Hardware
) -> tuple[Tensor, dict[str, Tensor]]:
    """One update. Returns the gradient's norm before clipping, and figures whose means go into metrics.csv."""
    texts = len(batch["ids"])
    own = ranks.share(batch)  # all of it, unless torchrun has started several processes
    loss = accuracy = torch.zeros((), device=hardware.device)
    optimizer.zero_grad()
    if len(own["ids"]):  # a last small batch may leave a rank without any
        logits = hardware.forward(model, own["ids"], own.get("vectors"), own["lengths"]).float()
        loss = compute_loss(logits, own["targets"]) / texts
        loss.backward()
        accuracy = (logits.argmax(1) == own["targets"].argmax(1)).double().sum() / texts
    ranks.sum_gradients(model.parameters(), tables=[model.embedding.weight])
    ranks.copy_buffers(model)
    norm = clip_each(model.parameters(), args.child_grad_bound)
    optimizer.step()
    figures = {"train_loss": ranks.total(loss), "train_accuracy": ranks.total(accuracy)}
    return norm, figures


def update_average(average: TextNAS, model: TextNAS, step: int, span: float) -> None:
    """Over about `span` steps. Early on it is over fewer, so that the random start is soon forgotten."""
    share = min(1, AVERAGE_EVERY / min(span, 1 + step / 4))
    averages = average.state_dict()
    for name, now in model.state_dict().items():
        if now.is_floating_point():
            averages[name].lerp_(now, share)
        else:
            averages[name].copy_(now)


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["model.pth", "best_model.pth", "classes.csv"]
COLUMNS = ["epoch", "lr", "train_loss", "valid_loss", "train_accuracy", "valid_accuracy", "valid_macro_f1"]


def load_data(args: Namespace, run: Run | None, start: Mapping[str, Any]) -> sentences.Data:
    """The texts, with the architecture among their encoders. `start` is any checkpoint that gives the weights."""
    architecture = choose_architecture(args)
    corpus = sentences.load(args, run)
    resumed = run.earlier_encoders if run and run.resuming else None
    vector_width = None
    if "embedding.weight" in start.get("model", {}):
        vector_width = start["model"]["embedding.weight"].shape[1]
    elif args.embedding_path and not resumed:
        vector_width = sentences.vector_width(Path(args.embedding_path))
    size_to_data(args, corpus, vector_width)
    data = sentences.encode(corpus, args, (run.hardware if run else CPU).device, resumed)
    data.encoders["architecture"] = architecture
    data.fingerprints["architecture"] = folder.fingerprint(repr(architecture).encode())
    return data


def train(args: Namespace) -> None:
    repeatable = torch.backends.cudnn.flags(enabled=True, deterministic=args.fixed_seed, allow_tf32=False)
    with Run(args, TRAINER, __file__, OWN_FILES) as run, repeatable:
        hardware = run.hardware
        reports = nni.Reports(run) if args.upstream_reports else None
        start = reports.starting_weights() if reports else run.starting_weights()
        data = load_data(args, run, start)
        model = hardware.build(lambda: build_model(args, data.encoders), "Lower --child_out_filters")
        if start:
            start_from(start, model, data.encoders)
        elif args.embedding_path and not run.resuming:
            load_word_vectors(model, args, data.encoders)
        optimizer = build_optimizer(model, args)
        order = Shuffled(len(data.train), args.batch_size, args.seed)
        per_epoch = order.per_epoch
        if reports:
            reports.go_on(optimizer, per_epoch)
        run.begin(  # if the folder holds a run, this restores its weights, optimizer, random state and run.step
            model,
            [optimizer],
            steps=args.num_epochs * per_epoch,
            encoders=data.encoders,
            data=data.fingerprints,
            columns=COLUMNS,
            may_change=["num_epochs"],  # the schedule does not depend on the run's length
        )
        scored = model  # what is validated and kept: the model, or a moving average of it
        if args.average_epochs:
            scored = copy.deepcopy(model)
            scored.load_state_dict(run.state.get("average", model.state_dict()))
            run.state["average"] = scored.state_dict(keep_vars=True)  # its own tensors, so they stay current

        stretches = min(args.evals_per_epoch, per_epoch)  # in an epoch
        ends = (math.ceil(count * per_epoch / stretches) for count in itertools.count(1))
        for stretch in run.stretches(ends):  # a stretch counts as done only after its validation
            epoch = stretch // stretches
            rate = learning_rate(args, epoch)
            rates.set_rate(optimizer, rate)
            model.train()
            for rows in run.batches(order):  # it times and counts steps, saves, and stops on a signal
                norm, figures = train_step(model, optimizer, data.train.batch(rows, hardware.device), args, hardware)
                run.note(len(rows), **figures)
                if args.average_epochs and run.step % AVERAGE_EVERY == 0:
                    update_average(scored, model, run.step, args.average_epochs * per_epoch)
                if reports:
                    reports.after_step(figures, epoch, rate, norm, len(rows))
            if (epoch + 1) % args.eval_every_epochs == 0 or epoch + 1 == args.num_epochs:
                if reports:
                    reports.report_test(scored, data, epoch)
                validate(run, scored, data, epoch, per_epoch)
            if reports:
                reports.after_epoch(scored)
        if not run.finished:
            sentences.close(run, data)
        run.report("accuracy", baseline_name="commonest class")


def validate(run: Run, model: TextNAS, data: sentences.Data, epoch: int, per_epoch: int) -> None:
    """Keep the model if it is the best, and record a row. At an epoch's end, stop if --patience has run out."""
    args = run.args
    valid = sentences.evaluate(model, data.valid, args.eval_batch_size)
    run.keep_if_best(valid, args.best_by, model)
    steps_since_best = run.step - run.best["step"]
    row = {"epoch": epoch, "lr": learning_rate(args, epoch), **run.means()}
    run.record(row | {f"valid_{name}": score for name, score in valid.items()})
    has_stalled = args.patience and steps_since_best >= args.patience * per_epoch
    if run.step % per_epoch == 0 and ranks.total(has_stalled):  # on GPUs, the ranks' scores may differ
        run.end_early()


# ----------------------------------------------------------------------------------------------------- prediction


def load_predictor(args: Namespace, hardware: Hardware) -> serving.Model:
    saved = serving.load_trained(args, TRAINER, __file__)
    if "encoders" not in saved:
        saved = nni.complete(saved, args, load_data)
    model = build_model(args, saved["encoders"])
    checkpoint.copy_weights(model, saved["model"])
    return sentences.predictor(model.to(hardware.device), saved, args, hardware.device)


def load(path: str | Path, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint. Its `predict` also takes a list of texts."""
    return serving.load(build_parser(), load_predictor, path, device)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    serving.train_or_predict(parse_flags(argv), train, load_predictor)


if __name__ == "__main__":
    sys.exit(main())
