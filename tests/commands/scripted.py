"""Tiny models whose weights are set by hand, so that what they say is known."""

import torch

from tests.backbones import tiny

NAMES = ("amber", "birch", "cedar", "fern", "dune")
BIO = {"amber": "B-PER", "birch": "I-PER", "cedar": "B-LOC"}


def _passing_tokens_through(folder, kind, task, tokenizer, last_layer, outputs, **settings):
    """With every block silent, the last layer sees each token as a one-hot vector."""
    network = tiny.save(folder, kind, task, tokenizer, hidden_size=32, **settings)
    for name, parameter in network.named_parameters():
        parameter.fill_("norm.weight" in name.lower())
    network.get_input_embeddings().weight.copy_(torch.eye(32))
    for word, output in outputs.items():
        getattr(network, last_layer).weight[output, tokenizer.convert_tokens_to_ids(word)] = 2
    return network


def tagger(folder, tags, calls):
    """It gives each word in `calls` its tag there, and every other the first of `tags`."""
    outputs = {word: tags.index(tag) for word, tag in calls.items()}
    parts = tiny.tokenizer(more=NAMES), "classifier", outputs
    labels = {"num_labels": len(tags), "id2label": dict(enumerate(tags))}
    network = _passing_tokens_through(folder, "bert", "ForTokenClassification", *parts, **labels)
    network.classifier.bias[0] = 5
    network.save_pretrained(folder)
    return folder


def generator(folder, script, **tokenizer_options):
    """It follows each word of `script` by the next, and the last by its end token."""
    more = [each for each in dict.fromkeys(script) if each not in tiny.WORDS]
    tokenizer = tiny.tokenizer("<s> $A", more=more, **tokenizer_options)
    outputs = dict(zip(script, tokenizer.convert_tokens_to_ids([*script[1:], "</s>"]), strict=True))
    parts, settings = (tokenizer, "lm_head", outputs), {"max_position_embeddings": 128}
    _passing_tokens_through(folder, "llama", "ForCausalLM", *parts, **settings).save_pretrained(
        folder
    )
    return folder
