"""TextNAS: a sentence classifier of convolutions, pooling, GRUs and attention, computed on real tokens only.

Wang et al., AAAI 2020, arXiv:1912.10729; "upstream" is the example in Microsoft NNI, which pads every text to full
length. The results are the same, batch-norm statistics included. The architecture search is not part of this script.

The data is a table or JSON Lines file of texts and labels, lines that start with their label, or sentiment trees.

  python train_textnas.py                            # a demo on generated reviews
  python train_textnas.py --train_data reviews.csv   # the same command resumes a stopped run
  python train_textnas.py --predict new.txt
"""

import copy
import math
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, folder, log, ranks
from common.errors import InputError
from common.folder import output_path
from common.hardware import Hardware, select_hardware
from common.kernels.dropout import dropout
from common.kernels.lean_parallel import lean_parallel
from common.kernels.linear import LargeLinear
from common.kernels.padded_norm import Normalised, padded_batch_norm
from common.kernels.ragged import Layout, attend, average_pool, convolve, max_pool
from common.kernels.ragged_gru import summed_gru
from common.kernels.transfers import on_host, upload
from common.run import Run
from common.sentences import scores
from common.sentences.answers import Classifier, write_predictions
from common.sentences.closing import close
from common.sentences.data import Data, Selection, encode, read_corpus
from common.sentences.demo import write_demo
from common.sentences.encoding import PAD, UNKNOWN, Encoded, Encoding
from common.sentences.labels import grade_targets
from common.sentences.pretrained import Pretrained
from common.sentences.reading import FORMATS, Reader
from common.sentences.texts import Texts
from common.sentences.vectors import read_vectors
from common.tables import options, serving
from common.tables.options import ReadOptions, Sources
from common.tables.predictions import Target
from common.tables.typed import Source
from common.upstream import nni, nni_architecture, stopping
from common.upstream.nni_architecture import STEM, Choice

TRAINER = "train_textnas"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "max_input_length": "auto",  # load_data and size_to_data settle each "auto"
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
    "padding_in_norm": False,
    "word_dropout": 0.2,
    "embed_keep_prob": 0.5,
    "num_epochs": "auto",
    "batch_size": "auto",
    "eval_batch_size": 256,
    "child_lr_max": 0.003,
    "child_lr_min": 0.001,
    "child_lr_T_0": "auto",
    "adam_eps": 1e-8,
    "child_l2_reg": 0.0,
    "average_epochs": 1.0,
    "evals_per_epoch": "auto",
    "patience": 3,
    "log_every": 0,
    "blend": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"num_epochs": 6},
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "output", "seed": 1234},
    "paper": {"is_binary": True, "child_l2_reg": 1e-6, "child_lr_min": 5e-6, "seed": 1234},  # the SST-2 recipe
}
UPSTREAM_PRESETS = ("upstream", "paper")
ALIASES = {"--seed": "--global_seed", "--restart": "--reset_output_dir"}
MODEL_FLAGS = [
    "child_out_filters",
    "child_out_filters_scale",
    "output_type",
    "is_binary",
    "max_input_length",
    "lowercase",
    "subwords",
]
IDLE_FLAGS = ["child_lr", "checkpoint_dir"]
NO_EFFECT_ON_WEIGHTS = ["is_cuda", "fixed_seed", "load_checkpoint", "log_every", "eval_batch_size", *IDLE_FLAGS]
NO_EFFECT_ON_WEIGHTS += ["data_path", "format", "text_column", "label_column"]  # the data itself is compared
NO_EFFECT_ON_WEIGHTS += ["child_fixed_arc", "multi_path"]  # and so is the architecture
NO_EFFECT_ON_WEIGHTS += ["embedding_path"]  # and the file's content
RELEASED = {"blend": False, "encoder": None, "patience": 0}  # for runs that are older than these flags
MAX_TOKENS = 4096
MAX_WORDS = 50_000


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    parser.reword(split="What is held out. `last` takes the texts at the end of the file.")
    add = parser.group("texts (a column is given by name, or by number from 1)")
    add(
        "--format",
        choices=FORMATS,
        help="The files' format, which is guessed unless given. `labelled` lines start with a label; `lines` do not.",
    )
    add("--text_column", metavar="COLUMN", help="The column or JSON key of the text. Columns such as a,b are joined.")
    add("--label_column", metavar="COLUMN", help="The column or JSON key of the label. It is guessed unless given.")
    add("--embedding_path", metavar="FILE", help="Start from the vectors in a GloVe, word2vec or fastText text file.")
    add(
        "--encoder", metavar="NAME", help="Also read each word through this pretrained encoder, a hub name or a folder."
    )
    add("--is_binary", **cli.OFF, help="Make labels 0 and 1 one class and 3 and 4 another, and leave out 2.")
    add("--graded", **cli.OFF, help="With --is_binary, train on all five labels as probabilities of the two classes.")
    add("--max_input_length", type=cli.positive, default=64, help="A text is cut after this many tokens.")
    add("--min_count", type=cli.positive, default=1, help="Words that are rarer than this count as unknown.")
    add(
        "--vocabulary_from",
        choices=["train", "all"],
        default="all",
        help="The data that gives the vocabulary. `all` adds the words of the validation and test data.",
    )
    add("--lowercase", **cli.OFF, help="Ignore letter case.")
    add("--subwords", **cli.OFF, help="Add the vectors of its character n-grams to a word, even to an unknown one.")
    add("--distinct", **cli.OFF, help="Train only once an epoch on a text that is repeated with the same label.")
    options.add_flags(parser.group)

    add = parser.group("model")
    add("--blend", **cli.OFF, help="Also fit a linear model on n-grams, and predict with the best blend of the two.")
    add("--child_fixed_arc", metavar="FILE", help="Read the architecture from this JSON file, as NNI writes it.")
    add("--built_in", choices=list(BUILT_IN), default="published", help="The architecture, unless a file gives it.")
    add("--child_num_layers", type=cli.positive, default=24, help="Use the first N layers of the built-in network.")
    add("--child_out_filters", type=cli.positive, default=256, help="The width of the layers, a multiple of 4.")
    add("--embedding_size", type=cli.positive, default=300, help="The word vectors' width, unless a file gives them.")
    add("--init_range", type=cli.factor, default=0.25, help="Random word vectors start between -X and X.")
    add("--output_type", choices=["avg", "max"], default="avg", help="How a text's tokens are pooled at the end.")
    add("--padding_in_norm", **cli.ON, help="Make batch norm count padding up to --max_input_length, as upstream does.")
    add("--word_dropout", type=cli.fraction, default=0.0, help="The share of training words that are made unknown.")
    add("--embed_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps of the word vectors.")
    add("--cnn_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps after a convolution.")
    add("--lstm_out_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps after a GRU.")
    add("--attention_keep_prob", type=cli.share, default=0.8, help="The share that dropout keeps of attention weights.")
    add("--final_output_keep_prob", type=cli.share, default=1.0, help="The share that dropout keeps after pooling.")

    add = parser.group("training")
    add("--num_epochs", type=cli.positive, default=10, help="The number of passes over the data.")
    add("--patience", type=cli.count, default=0, help="Stop after N epochs with no better model. 0 means never.")
    add("--batch_size", type=cli.positive, default=128, help="The number of texts in a step, over all devices.")
    add("--eval_batch_size", type=cli.positive, default=128, help="The number of texts that are scored at a time.")
    add("--child_lr_max", type=cli.factor, default=0.002, help="The learning rate as each cosine cycle starts.")
    add("--child_lr_min", type=cli.factor, default=0.001, help="The learning rate that a cycle falls towards.")
    add("--child_lr_T_0", type=cli.positive, default=10, help="The number of epochs in the first cycle.")
    add("--child_lr_T_mul", type=cli.positive, default=2, help="Each cycle is N times as long as the one before.")
    add("--adam_eps", type=cli.share, default=1e-3, help="The epsilon of the Adam optimizer.")
    add("--child_l2_reg", type=cli.factor, default=3e-6, help="The weight of the L2 penalty.")
    add("--child_grad_bound", type=cli.nonnegative, default=5.0, help="Clip each gradient to this norm. 0 means never.")
    add(
        "--average_epochs",
        type=cli.nonnegative,
        default=0.0,
        help="Validate and keep a moving average of the weights over this many epochs. 0 means no average.",
    )
    add("--eval_every_epochs", type=cli.positive, default=1, help="Validate in every N-th epoch, and in the last.")
    add("--evals_per_epoch", type=cli.positive, default=1, help="The number of validations in each such epoch.")
    add("--log_every", type=cli.count, default=50, help="Log a batch's loss every N steps. 0 means never.")

    add = parser.group("upstream's other flags")
    add("--data_path", metavar="DIR", help="The folder with sst/trees/{train,dev,test}.txt and glove.840B.300d.txt.")
    add("--load_checkpoint", **cli.OFF, help="Go on from upstream's model.pth in the folder. Our runs always go on.")
    add("--class_num", type=cli.positive, help="The number of classes, for labels from 0. It is counted otherwise.")
    add("--train_ratio", type=cli.share, default=1.0, help="The chance that a training example is kept.")
    add("--valid_ratio", type=cli.share, default=1.0, help="The chance that a validation example is kept.")
    add("--child_out_filters_scale", type=cli.positive, default=1, help="Multiply the width of the layers by N.")
    add("--multi_path", **cli.GUESSED, help="Whether a layer may read any of the last 5. Otherwise the file decides.")
    add("--is_mask", **cli.ON, help="Set the padding to 0 between attention and the next batch norm.")
    add("--fixed_seed", **cli.ON, help="Make cuDNN deterministic.")
    add("--is_cuda", **cli.ON, help="False means the same as --forcecpu.")
    add("--child_optim_algo", choices=["adam"], default="adam", help="Adam is the only optimizer.")
    add("--child_lr_decay_scheme", choices=["cosine"], default="cosine", help="Cosine cycles are the only schedule.")
    for name in IDLE_FLAGS:
        add(f"--{name}", metavar="VALUE", help="This is accepted, but does nothing.")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    if args.train_data and args.data_path:
        parser.error("give only one of --train_data and --data_path")
    has_upstreams_flags = args.data_path or args.child_fixed_arc or args.preset in UPSTREAM_PRESETS
    if has_upstreams_flags and not args.train_data:
        parser.apply_preset(args, "upstream")
        use_data_path(args, Path(args.data_path or "data"))
    else:
        parser.apply_preset(args, parser.implied_by_data(args))
    parser.check_data_flags(args)
    if args.child_out_filters * args.child_out_filters_scale % HEADS:
        parser.error(f"--child_out_filters must be a multiple of {HEADS}, the number of attention heads")
    if args.max_input_length != "auto" and args.max_input_length > MAX_TOKENS:
        parser.error(f"--max_input_length is limited to {MAX_TOKENS}")
    if args.child_num_layers > len(BUILT_IN[args.built_in]) and "built_in" not in args.typed:
        args.built_in = "published"
    if not (args.is_cuda or args.forcecuda):
        args.forcecpu = True
    if args.load_checkpoint:
        args.restart = False
    cli.warn_unused(args, " ".join(IDLE_FLAGS))
    cli.warn_unused(args, "graded", not args.is_binary, "without --is_binary")
    return args


def use_data_path(args: Namespace, path: Path) -> None:
    """The files that no flag names are those in upstream's data folder."""
    args.data_path = str(path)
    for flag, name in nni.TREES.items():
        if not getattr(args, flag):
            setattr(args, flag, str(path / name))
    if args.embedding_path is None and args.preset in UPSTREAM_PRESETS:
        vectors = path / nni.VECTORS
        if vectors.exists():
            args.embedding_path = str(vectors)
        elif not args.predict:
            log.warn(f"there is no {vectors}, so all word vectors start at random")


def use_demo_data(args: Namespace, place: Path) -> None:
    args.train_data = str(place / "demo_train.csv")
    args.test_data = str(place / "demo_test.csv")
    args.distinct = False
    write_demo(Path(args.train_data), Path(args.test_data))


def reader_of(args: Namespace) -> Reader:
    typed = {"text": args.text_column, "label": args.label_column}
    return Reader(cli.pick(ReadOptions, args), typed, args.format, args.is_binary)


def load_data(args: Namespace, inherited: Mapping[str, Any]) -> Data:
    """Read the data, settle the flags that depend on it, and encode it. A resumed run gives `inherited`."""
    corpus = read_corpus(cli.pick(Sources, args), reader_of(args), cli.pick(Selection, args))
    long_text = np.quantile(corpus.train.lengths, 0.99)
    cli.settle(args, inherited, max_input_length=int(np.clip(1.5 * long_text, 64, 400)))
    if args.distinct:
        corpus.train = corpus.train.without_repeats(args.max_input_length)
    size_to_data(args, corpus.train, inherited)
    return encode(corpus, cli.pick(Encoding, args), args.min_count, args.vocabulary_from)


def size_to_data(args: Namespace, texts: Texts, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`: about 6 million tokens of training, in 3 to 12 epochs."""
    counts = sorted(texts.word_counts().values(), reverse=True)
    min_count = counts[MAX_WORDS] + 1 if len(counts) > MAX_WORDS else 1
    lengths = texts.lengths.clip(max=args.max_input_length)
    batch_size = min(len(texts) / 100, 2500 / lengths.mean())  # for 100 steps an epoch, of at most 2,500 tokens
    cli.settle(args, inherited, min_count=min_count, batch_size=int(np.clip(batch_size, 16, 256)))

    per_epoch = math.ceil(len(texts) / args.batch_size)
    most_epochs = int(np.clip(600 / per_epoch, 12, 40))  # a tiny set needs its steps too
    epochs = int(np.clip(round(6e6 / lengths.sum()), 3, most_epochs))
    validations = int(np.clip(per_epoch // 50, 1, 3))
    cli.settle(args, inherited, num_epochs=epochs, evals_per_epoch=validations)
    cli.settle(args, inherited, child_lr_T_0=args.num_epochs)


def read_architecture(args: Namespace) -> list[Choice]:
    path = args.child_fixed_arc
    if not path:
        layers = BUILT_IN[args.built_in]
        if args.child_num_layers > len(layers) or (args.multi_path is False and layers is PUBLISHED):
            raise InputError(f"the {args.built_in} network has {len(layers)} multi-path layers; see --child_fixed_arc")
        return layers[: args.child_num_layers]
    layers = nni_architecture.read(path, args.multi_path)
    if "child_num_layers" in args.typed and args.child_num_layers != len(layers):
        raise InputError(f"--child_num_layers is {args.child_num_layers}, but {path} has {len(layers)}; drop the flag")
    args.child_num_layers = len(layers)
    return layers


def load_vectors(args: Namespace, data: Data, run: Run, source: Mapping[str, Any]) -> dict[int, np.ndarray]:
    """The vectors of --embedding_path by row, which also settle --embedding_size. Only fresh weights need them."""
    if not args.embedding_path:
        return {}
    if run.resuming or source:
        args.embedding_size = run.saved_settings.get("embedding_size") or embedding_width(source["model"])
        return {}
    width, vectors = read_vectors(Path(args.embedding_path), data.encoders["vocabulary"], args.lowercase)
    if "embedding_size" in args.typed and args.embedding_size != width:
        raise InputError(f"--embedding_size is {args.embedding_size}, but the vectors' is {width}; drop the flag")
    args.embedding_size = width
    return vectors


@dataclass(frozen=True)
class Recipe:
    """The flags that the step and the loop use. `cli.pick` fills each field from the flag of its name."""

    preset: str
    seed: int
    num_epochs: int
    patience: int
    batch_size: int
    eval_batch_size: int
    child_lr_max: float
    child_lr_min: float
    child_lr_T_0: int
    child_lr_T_mul: int
    adam_eps: float
    child_l2_reg: float
    child_grad_bound: float
    average_epochs: float
    eval_every_epochs: int
    evals_per_epoch: int
    log_every: int


# ---------------------------------------------------------------------------------------------------------- model
# B texts, T real tokens in the batch, C channels, G pieces of a token: its word, and then any n-grams.
# Every activation is (T, C), text after text. A Layout knows which text each token belongs to.

HEADS = 4
CONVOLUTION_WIDTHS = {0: 1, 1: 3, 2: 5, 3: 7}  # by operation
AVERAGE_POOL, MAX_POOL, GRU, ATTENTION = range(4, 8)

# For each layer: the number of its operation, the layer that it reads, and the layers that are added to its output.
PUBLISHED: list[Choice] = [
    (5, STEM, []),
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
COMPACT: list[Choice] = [
    (0, STEM, []),
    (1, 0, [0]),
    (6, 1, [1]),
]
BUILT_IN = {"published": PUBLISHED, "compact": COMPACT}


class Norm(nn.Module):
    """Batch norm, which also counts the layout's padding as holding `padding_value`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor, layout: Layout, padding_value: Tensor | float = 0.0) -> Normalised:
        return padded_batch_norm(self.bn, x, layout.padding, padding_value)


class Convolution(nn.Module):
    def __init__(self, inputs: int, channels: int, width: int, drop_prob: float) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, channels, width)
        self.bn = Norm(channels)
        self.drop_prob = drop_prob

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        x = convolve(self.conv, x, layout)
        x = self.bn(x, layout).tokens.relu()
        return dropout(x, self.drop_prob, self.training)


class AveragePool(nn.Module):
    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return average_pool(x, layout)


class MaxPool(nn.Module):
    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return max_pool(x, layout)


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
        self.linear_q = LargeLinear(channels, channels)
        self.linear_k = LargeLinear(channels, channels)
        self.linear_v = LargeLinear(channels, channels)
        self.bn = Norm(channels)
        self.drop_prob = drop_prob

    def forward(self, x: Tensor, layout: Layout) -> Normalised:
        projections = [self.linear_q(x), self.linear_k(x), self.linear_v(x)]
        qkv = torch.cat(projections, 1).relu_()  # (T, 3 C)
        x = attend(qkv, layout, HEADS, self.drop_prob if self.training else 0.0)
        return self.bn(x, layout)


def build_operation(operation: int, channels: int, dropouts: Mapping[str, float]) -> nn.Module:
    if operation in CONVOLUTION_WIDTHS:
        return Convolution(channels, channels, CONVOLUTION_WIDTHS[operation], dropouts["cnn"])
    if operation == AVERAGE_POOL:
        return AveragePool()
    if operation == MAX_POOL:
        return MaxPool()
    if operation == GRU:
        return Recurrent(channels, dropouts["lstm_out"])
    return Attention(channels, dropouts["attention"])


class Layer(nn.Module):
    """An operation, plus the outputs of some earlier layers, and then batch norm."""

    def __init__(self, op: nn.Module, channels: int, is_mask: bool) -> None:
        super().__init__()
        self.op = op
        self.bn = Norm(channels)
        self.is_mask = is_mask

    def forward(self, x: Tensor, skips: Sequence[Tensor], layout: Layout) -> Tensor:
        result = self.op(x, layout)
        padding_value: Tensor | float = 0.0
        if isinstance(result, Normalised):  # attention ends in a batch norm, which moves the padding away from 0
            if not self.is_mask:
                padding_value = result.padding_value
            result = result.tokens
        return self.bn(sum(skips, result), layout, padding_value).tokens


class Blend(nn.Module):
    """A learned average of all layers' outputs."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.full((layers, 1, 1, 1), 1 / layers))

    def forward(self, outputs: list[Tensor]) -> Tensor:
        shares = self.w.flatten().softmax(0)
        return torch.tensordot(shares, torch.stack(outputs), 1)


class Words(nn.Embedding):
    def forward(self, pieces: Tensor, summed: bool = False) -> Tensor:
        """If `summed`, (T, G) -> (T, embedding_size): a word's vector, plus its n n-grams' sum over the root of n."""
        if not summed:
            return super().forward(pieces)
        present = pieces != PAD
        sizes = present.sum(1)  # (T,)
        ngram_weights = (sizes - 1).clamp(min=1).rsqrt()
        weights = ngram_weights[:, None].repeat(1, pieces.shape[1]).to(self.weight)  # (T, G)
        weights[:, 0] = 1
        bag = partial(F.embedding_bag, weight=self.weight, mode="sum")
        if not pieces.is_cpu:  # where picking out the pieces would mean waiting
            return bag(pieces.long(), per_sample_weights=weights, padding_idx=PAD)
        return bag(pieces[present].long(), offsets=sizes.cumsum(0) - sizes, per_sample_weights=weights[present])


class TextNAS(nn.Module):
    """Upstream's network, with its parameter names.

    `dropouts` has rates for any of word, embed, cnn, lstm_out, attention and final_output. `vector_size` is the
    width of a pretrained encoder's vectors, if the model also reads those.
    """

    def __init__(
        self,
        words: int,
        classes: int,
        architecture: Sequence[Choice] = PUBLISHED,
        *,
        embedding_size: int = 300,
        channels: int = 256,
        max_input_length: int = 64,
        output_type: str = "avg",
        is_mask: bool = True,
        padding_in_norm: bool = True,
        dropouts: Mapping[str, float] | None = None,
        vector_size: int = 0,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.limit = max_input_length
        self.output_type = output_type
        self.padding_in_norm = padding_in_norm
        self.dropouts = defaultdict(float, dropouts or {})

        self.embedding = Words(words, embedding_size, PAD)
        self.init_conv = Convolution(embedding_size + vector_size, channels, 1, self.dropouts["cnn"])
        self.layers = nn.ModuleList()
        for operation, _, _ in architecture:
            op = build_operation(operation, channels, self.dropouts)
            self.layers.append(Layer(op, channels, is_mask))
        self.linear_combine = Blend(len(architecture))
        self.linear_out = nn.Linear(channels, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv1d | nn.Linear):
                nn.init.xavier_uniform_(module.weight)

    def forward(self, ids: Tensor, vectors: Tensor | None = None) -> Tensor:
        """(B, longest) words, or (B, longest, G) words and n-grams, filled up with PAD -> (B, classes) logits.

        `vectors` are (B, longest, vector_size). The padding is dropped in here, after DataParallel has split the rows.
        """
        real = torch.atleast_3d(on_host(ids))[..., 0] != PAD
        layout = Layout(real, self.limit, self.padding_in_norm, ids.device)
        pieces = torch.atleast_3d(ids)[layout.text, layout.place]  # (T, G)
        x = self.embed(pieces, self.dropouts["word"] if self.training else 0.0)  # (T, embedding_size)
        if vectors is not None:
            x = torch.cat([x, vectors[layout.text, layout.place].to(x)], 1)
        x = dropout(x, self.dropouts["embed"], self.training)
        x = self.init_conv(x, layout)  # the stem, (T, C)
        outputs: list[Tensor] = []
        for layer, (_, source, skips) in zip(self.layers, self.architecture, strict=True):
            if outputs:  # the first layer reads the stem
                x = outputs[source]
            outputs.append(layer(x, [outputs[skip] for skip in skips], layout))
        pooled = self.pool(self.linear_combine(outputs), layout)  # (B, C)
        pooled = dropout(pooled, self.dropouts["final_output"], self.training)
        return self.linear_out(pooled)

    def embed(self, pieces: Tensor, word_dropout: float) -> Tensor:
        if word_dropout:  # the n-grams stay, as they do for a word that is really unknown
            dropped = torch.rand(len(pieces), device=pieces.device) < word_dropout
            pieces[:, 0].masked_fill_(dropped, UNKNOWN)
        return self.embedding(pieces, summed=True)

    def pool(self, x: Tensor, layout: Layout) -> Tensor:
        """(T, C) -> (B, C): the mean or the maximum over each text's tokens."""
        pooled = x.new_zeros(len(layout.lengths), x.shape[1])
        if self.output_type == "avg":
            return pooled.index_add_(0, layout.text, x) / layout.lengths[:, None]
        texts = layout.text[:, None].expand_as(x)
        return pooled.scatter_reduce(0, texts, x, "amax", include_self=False)


def build_model(settings: Mapping[str, Any], encoders: Mapping[str, Any]) -> TextNAS:
    """`settings` are the flags, either as typed or as a checkpoint has stored them."""
    dropouts = {"word": settings["word_dropout"]}
    for place in ("embed", "cnn", "lstm_out", "attention", "final_output"):
        dropouts[place] = 1 - settings[f"{place}_keep_prob"]
    return TextNAS(
        len(encoders["vocabulary"]),
        len(encoders["classes"]),
        encoders["architecture"],
        embedding_size=settings["embedding_size"],
        channels=settings["child_out_filters"] * settings["child_out_filters_scale"],
        max_input_length=settings["max_input_length"],
        output_type=settings["output_type"],
        is_mask=settings["is_mask"],
        padding_in_norm=settings["padding_in_norm"],
        dropouts=dropouts,
        vector_size=encoders["pretrained"]["width"] if "pretrained" in encoders else 0,
    )


def new_model(
    settings: Mapping[str, Any],
    encoders: Mapping[str, Any],
    vectors: Mapping[int, np.ndarray],
    hardware: Hardware,
) -> TextNAS:
    model = hardware.build(partial(build_model, settings, encoders), "Lower --child_out_filters")
    with torch.no_grad():
        model.embedding.weight[UNKNOWN:].uniform_(-settings["init_range"], settings["init_range"])
        for row, vector in vectors.items():
            model.embedding.weight[row] = torch.from_numpy(vector)
    return model


def embedding_width(weights: Mapping[str, Tensor]) -> int:
    return weights["embedding.weight"].shape[1]


def copy_weights(model: TextNAS, source: Mapping[str, Any], encoders: Mapping[str, Any]) -> None:
    """Words and classes are matched by name. Upstream's files have neither, so their shapes must fit."""
    ids = {}
    before = source.get("encoders")
    if before:
        ids["embedding.weight"] = encoders["vocabulary"], before["vocabulary"]
        ids["linear_out.weight"] = ids["linear_out.bias"] = encoders["classes"], before["classes"]
    checkpoint.copy_weights(model, source["model"], ids)


# ----------------------------------------------------------------------------------------------------------- step

NEUTRAL_GRADE = 2
AVERAGE_EVERY = 4  # steps


def learning_rate(recipe: Recipe, epoch: int) -> float:
    """Cosine cycles with restarts (Loshchilov and Hutter 2017), stepped once an epoch."""
    length = recipe.child_lr_T_0
    while epoch >= length:
        epoch -= length
        length *= recipe.child_lr_T_mul
    span = recipe.child_lr_max - recipe.child_lr_min
    return recipe.child_lr_min + span * (1 + math.cos(math.pi * epoch / length)) / 2


def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Summed over the texts. `targets` are (B,) class numbers, or under --graded (B, classes) probabilities."""
    return F.cross_entropy(logits, targets, reduction="sum")


def clip_each(parameters: Iterable[Tensor], bound: float) -> Tensor:
    """Limit the norm of each gradient by itself, unless `bound` is 0. Returns their joint norm from before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    squares = [gradient.flatten() @ gradient.flatten() for gradient in gradients]
    norms = torch.stack(squares).sqrt().double()
    factors = torch.where(norms > (bound or math.inf), bound / (norms + 1e-6), 1)
    for gradient, factor in zip(gradients, factors, strict=True):
        if not factor.is_cpu or factor != 1:  # asking a GPU would cost more than the product
            gradient.mul_(factor)
    return norms.norm()


class Stepped(NamedTuple):
    loss: float
    norm: float  # of the gradient, before clipping
    right: int  # how many texts were classified correctly


class Learner:
    """A model and its optimizer. `scored` is what is validated and kept: the model, or a moving average of it."""

    def __init__(self, model: TextNAS, recipe: Recipe, hardware: Hardware, per_epoch: int) -> None:
        self.model = model
        self.recipe = recipe
        self.hardware = hardware
        self.per_epoch = per_epoch
        self.net = lean_parallel(model, hardware, tables=[model.embedding])
        self.scored = copy.deepcopy(model) if recipe.average_epochs else model
        self.optimizer = torch.optim.Adam(
            model.parameters(),
            eps=recipe.adam_eps,
            weight_decay=recipe.child_l2_reg,
            fused=True,
        )
        self.grade_targets = grade_targets(2).to(hardware.device)

    def step(self, texts: Encoded, rows: np.ndarray) -> Stepped:
        """One update on these rows."""
        self.optimizer.zero_grad()
        device = self.hardware.device
        loss = right = torch.zeros((), device=device)
        own_rows = ranks.share(rows)
        if len(own_rows):  # under torchrun, a last small batch may leave a rank without any
            inputs = [upload(tensor, device) for tensor in texts.inputs(own_rows)]
            with self.hardware.autocast():
                logits = self.net(*inputs).float()  # (B, classes)
            targets = labels = upload(texts.labels[own_rows], device)
            if texts.graded:
                unused_classes = logits.shape[1] - 2  # --class_num may ask for more than two
                targets = F.pad(self.grade_targets[labels], (0, unused_classes))
                labels = labels > NEUTRAL_GRADE
            loss = compute_loss(logits, targets) / len(rows)
            loss.backward()
            right = (logits.argmax(1) == labels).sum()
        ranks.sum_gradients(self.model.parameters(), tables=[self.model.embedding.weight])
        ranks.copy_buffers(self.model)
        norm = clip_each(self.model.parameters(), self.recipe.child_grad_bound)
        self.optimizer.step()
        own_norm = norm / ranks.count()  # every rank has the whole norm, and the results are summed
        results = torch.stack([loss.double(), own_norm, right.double()])
        read = ranks.summed(results).tolist()  # together, so as to wait for a GPU or the other ranks only once
        return Stepped(loss=read[0], norm=read[1], right=int(read[2]))

    def update_average(self, step: int) -> None:
        """Every few steps is enough. Early on the span is shorter, so that the random start is soon forgotten."""
        if self.scored is self.model or step % AVERAGE_EVERY:
            return
        span = min(self.recipe.average_epochs * self.per_epoch, 1 + step / 4)  # in steps
        share = min(1, AVERAGE_EVERY / span)
        averages = self.scored.state_dict()
        for name, now in self.model.state_dict().items():
            if share < 1 and now.is_floating_point():
                averages[name].lerp_(now, share)
            else:
                averages[name].copy_(now)


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["model.pth", "best_model.pth", "classes.csv"]


class Sums(NamedTuple):
    """Over the training texts since the last validation. `run.state` stores them as a plain list."""

    loss: float = 0.0
    right: int = 0
    texts: int = 0

    def plus(self, stepped: Stepped, texts: int) -> "Sums":
        return Sums(self.loss + stepped.loss * texts, self.right + stepped.right, self.texts + texts)


def validation_points(recipe: Recipe, epoch: int, per_epoch: int) -> set[int]:
    """After how many of this epoch's steps to validate."""
    if (epoch + 1) % recipe.eval_every_epochs and epoch + 1 < recipe.num_epochs:
        return set()
    count = min(recipe.evals_per_epoch, per_epoch)
    return {math.ceil(per_epoch * (k + 1) / recipe.evals_per_epoch) for k in range(count)}


def train_epochs(run: Run, learner: Learner, data: Data) -> None:
    recipe = learner.recipe
    per_epoch = learner.per_epoch
    batch_lines = nni.BatchLines(recipe.log_every)
    run.state.setdefault("sums", list(Sums()))
    for epoch in range(run.state.setdefault("epoch", run.step // per_epoch), recipe.num_epochs):
        if "stopped_at" in run.state:
            return
        order = np.random.default_rng([recipe.seed, epoch]).permutation(len(data.train))
        batches = np.split(order, range(recipe.batch_size, len(order), recipe.batch_size))
        rate = learning_rate(recipe, epoch)
        points = validation_points(recipe, epoch, per_epoch)
        for index in range(run.step - epoch * per_epoch, per_epoch):
            if index in points:
                validate(run, learner, data, epoch)
            run.stop_if_asked()
            run.save_if_due()
            rows = batches[index]
            with run.timed(len(rows)):
                learner.net.train()
                learner.optimizer.param_groups[0]["lr"] = rate
                stepped = learner.step(data.train, rows)
                run.require_finite(stepped.loss)
                learner.update_average(run.step)
                run.state["sums"] = list(Sums(*run.state["sums"]).plus(stepped, len(rows)))
            run.step += 1
            batch_lines.report(run.step, epoch, rate, texts=len(rows), **stepped._asdict())
        if per_epoch in points:
            validate(run, learner, data, epoch)
        nni.save(run, "model.pth", learner.model, per_epoch)
        run.state["epoch"] = epoch + 1
        if points and recipe.patience:
            stopping.end_if_best_is_old(run, recipe.patience * per_epoch)


def validate(run: Run, learner: Learner, data: Data, epoch: int) -> None:
    recipe = learner.recipe
    sums = Sums(*run.state["sums"])
    if not sums.texts:  # the run was stopped just after this validation
        return
    found = scores.evaluate(learner.scored, data.valid, recipe.eval_batch_size)
    if recipe.preset in UPSTREAM_PRESETS:
        nni.report_test(run.step, epoch, scores.evaluate(learner.scored, data.test, recipe.eval_batch_size))
    run.keep_if_best(found, "accuracy", learner.scored)
    if run.best["step"] == run.step:
        nni.save(run, "best_model.pth", learner.scored, learner.per_epoch)
    row = {"epoch": epoch, "lr": learning_rate(recipe, epoch)}
    row |= {"train_loss": sums.loss / sums.texts, "train_accuracy": sums.right / sums.texts}
    row |= {f"valid_{name}": value for name, value in found.items()}
    run.record(row)
    run.state["sums"] = list(Sums())


def finish(run: Run, learner: Learner, data: Data, blend: bool, holds_out: bool) -> None:
    batch_size = learner.recipe.eval_batch_size
    if not run.best:  # --load_checkpoint had no epoch left to train
        run.keep_if_best(scores.evaluate(learner.scored, data.valid, batch_size), "accuracy", learner.scored)
    close(run, data, batch_size, blend, holds_out)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        run.inherit(NO_EFFECT_ON_WEIGHTS, RELEASED)
        hardware = select_hardware(args)
        torch.backends.cudnn.deterministic = args.fixed_seed
        architecture = read_architecture(args)
        earlier = nni.earlier_checkpoint(run, args.load_checkpoint)
        source = earlier or run.starting_weights()
        if not args.train_data:
            use_demo_data(args, run.workspace())
        data = load_data(args, run.saved_settings)
        if args.encoder:
            data.add_vectors(Pretrained(args.encoder, hardware))
        encoders = data.encoders | {"architecture": architecture}
        run.refuse_changed_file("embedding_path")
        vectors = load_vectors(args, data, run, source)

        model = new_model(vars(args), encoders, vectors, hardware)
        del vectors  # they may be as large as the model
        if source:
            copy_weights(model, source, encoders)
        log.info(f"layers={len(architecture)} vocabulary={len(encoders['vocabulary'])}")
        per_epoch = math.ceil(len(data.train) / args.batch_size)
        learner = Learner(model, cli.pick(Recipe, args), hardware, per_epoch)
        if "optimizer_state_dict" in earlier:
            nni.restore_optimizer(learner.optimizer, earlier)
            run.step = min(earlier["epoch"], args.num_epochs) * per_epoch

        run.begin(
            model,
            [learner.optimizer],
            steps=run.state.get("stopped_at", args.num_epochs * per_epoch),
            encoders=encoders,
            data=data.fingerprints() | {"architecture": folder.fingerprint(repr(architecture).encode())},
            columns=["epoch", "lr", "train_loss", "valid_loss", "train_accuracy", "valid_accuracy", "valid_macro_f1"],
            may_change=[*NO_EFFECT_ON_WEIGHTS, "num_epochs"],  # the schedule does not depend on the run's length
        )
        if learner.scored is not model:
            learner.scored.load_state_dict(run.state.get("average", model.state_dict()))
            run.state["average"] = learner.scored.state_dict(keep_vars=True)  # its own tensors, so they stay current
        if not run.finished:
            log.settings(args, "num_epochs", "batch_size", "min_count")
            train_epochs(run, learner, data)
            finish(run, learner, data, args.blend, cli.pick(Sources, args).holds_out)
        run.report("accuracy", scores.BASELINE_NAME)


# ----------------------------------------------------------------------------------------------------- prediction


def load_model(args: Namespace, hardware: Hardware) -> Classifier:
    """The trained model. The model's flags in `args` become those that it was trained with."""
    saved = checkpoint.load_trained(args, TRAINER)
    if "encoders" in saved:
        settings = saved["settings"]
        encoders = saved["encoders"]
        cli.refuse_other_model(args, settings, MODEL_FLAGS)
        for name in MODEL_FLAGS:
            setattr(args, name, settings[name])
    elif args.train_data and "embedding.weight" in saved["model"]:
        encoders = load_data(args, {}).encoders | {"architecture": read_architecture(args)}
        settings = vars(args) | {"embedding_size": embedding_width(saved["model"])}
    else:
        raise InputError("upstream's checkpoints have no vocabulary: give the --data_path and flags of their run")
    model = build_model(settings, encoders)
    checkpoint.copy_weights(model, saved["model"])
    pretrained = None
    if "pretrained" in encoders:  # --encoder may say where it is now
        pretrained = Pretrained(args.encoder or encoders["pretrained"]["name"], hardware)
        if pretrained.fingerprint != encoders["pretrained"]["fingerprint"]:
            raise InputError(f"{pretrained.name} has other weights than the encoder of this model; see --encoder")
    return Classifier(model.to(hardware.device), encoders, cli.pick(Encoding, args), saved.get("partner"), pretrained)


def predict(args: Namespace) -> None:
    """Write a label and the classes' probabilities for each text of --predict."""
    classifier = load_model(args, select_hardware(args))
    path = output_path(args)
    write_predictions(path, classifier, args.predict, reader_of(args), args.eval_batch_size)


def load(path: serving.Location, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint. Its `predict` also takes a list of texts."""
    args = build_parser().for_model(path)
    with serving.loading(device) as hardware:
        classifier = load_model(args, hardware)

    def write(target: Target, source: Source, reading: ReadOptions) -> None:
        reader = replace(reader_of(args), options=reading)
        write_predictions(target, classifier, source, reader, args.eval_batch_size)

    return serving.Model(write, single_name="text")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if not args.predict or (args.train_data and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
