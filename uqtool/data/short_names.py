"""Well-known data sets on the Hub, by the short names that stand for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HubDataset:
    id: str
    configuration: str | None = None
    ood_label: str | None = None  # its rows become a split of that name
    split_file: str | None = None  # to fetch train and test singly, where the rest is huge


SHORT_NAMES = {
    "cifar10": HubDataset("uoft-cs/cifar10"),
    "cifar100": HubDataset("uoft-cs/cifar100"),
    "svhn": HubDataset(
        "ufldl-stanford/svhn", split_file="cropped_digits/{}-00000-of-00001.parquet"
    ),
    "clinc150": HubDataset("clinc/clinc_oos", "plus", ood_label="oos"),
    "sst2": HubDataset("stanfordnlp/sst2"),
    "tweeteval": HubDataset("cardiffnlp/tweet_eval", "sentiment"),
    "cnn_dailymail": HubDataset("abisee/cnn_dailymail", "3.0.0"),
    "xsum": HubDataset("EdinburghNLP/xsum"),
    "dialogsum": HubDataset("knkarthick/dialogsum"),
    "multi30k": HubDataset("bentrevett/multi30k"),
    "xquad": HubDataset("google/xquad", "xquad.en"),
    "arc_easy": HubDataset("allenai/ai2_arc", "ARC-Easy"),
    "go_emotions": HubDataset("google-research-datasets/go_emotions", "simplified"),
}
