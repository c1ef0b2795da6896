"""Embedders, rerankers, taggers and pooled classifiers, beside the libraries that run them."""

import json

import pytest
import torch
from peft import AutoPeftModelForTokenClassification
from peft.utils.error import NoMatchingPeftModuleError
from sentence_transformers import CrossEncoder, SentenceTransformer
from seqeval import metrics as seqeval
from sklearn import metrics
from support import FIXTURES, ROOT, load_strictly, tune, tune_lines, write_jsonl
from test_card import ASKED, run_snippet
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

MINI, NER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
RANKER, TINY = "cross-encoder/ms-marco-MiniLM-L6-v2", FIXTURES / "encoders"
DATA = ROOT / "examples" / "data"
TEXTS = [
    "Ada Lovelace wrote to Charles Babbage from Saint-Étienne, not from the U.K.",
    "  Ünïcödé, ＷＩＤＥ ﬁ 日本語 🙂 in New York \t and\nSan Francisco  ",
    "[MASK] and <mask> met Wolfgang Schäuble's team at Deutsche Bank",
    "tea",
    "A long way to Tipperary. " * 90,
]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True)) + [("What is tea?", "Tea is a drink.")]


def texts_file(folder, texts=TEXTS):
    return write_jsonl(folder / "texts.jsonl", [{"text": text} for text in texts])


def assert_close(ours, theirs, atol=1e-5):
    torch.testing.assert_close(torch.tensor(ours), torch.as_tensor(theirs), rtol=0, atol=atol)


def vectors(folder, *flags):
    return [row["embedding"] for row in tune_lines("embed", *flags, "--data", texts_file(folder))]


def train(model, data, flags, folder):
    steps = "--steps 6 --lr 2e-3 --batch-size 4 --warmup 0 --eval-split 0"
    tune("train", "--model", model, "--data", data, *f"{steps} {flags}".split(), "--out", folder)
    return folder


def merge(adapter):
    tune("merge", "--adapter", adapter, "--dtype", "f32", "--out", adapter.with_name("merged"))
    return adapter.with_name("merged")


def in_f32(folder, kind=SentenceTransformer):
    return kind(str(folder), model_kwargs={"dtype": torch.float32})


@pytest.mark.parametrize("model", [MINI, "sentence-transformers/all-mpnet-base-v2"])
def test_a_real_embedders_vectors(model, tmp_path):
    assert_close(vectors(tmp_path, "--model", model), in_f32(model).encode(TEXTS))


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (MINI, "--matryoshka 64 --query-prompt asked: --max-length 40"),
        (TINY / "several/model", ""),
        (TINY / "without-prompt/model", "--document-prompt rain"),
        (TINY / "last-token/model", "--dora"),
        (TINY / "both-directions/model", ""),
        (FIXTURES / "classifiers/bert/model", "--bias all"),
        (FIXTURES / "classifiers/deberta-v3/model", "--max-length 50"),
    ],
)
def test_a_trained_embedder_loads_as_an_adapter_and_merged(model, flags, tmp_path, capsys):
    out = train(model, DATA / "questions.jsonl", f"--task embed {flags}", tmp_path / "out")
    ours = {
        name: vectors(tmp_path, "--adapter", out, "--prompt-name", name)
        for name in ["query", "document"]
    }
    before = vectors(tmp_path, "--model", model, "--prompt-name", "document")
    assert (torch.tensor(before) - torch.tensor(ours["document"])).abs().max() > 1e-3
    for peer in [in_f32(out), in_f32(merged := merge(out))]:
        assert_close(ours["query"], peer.encode_query(TEXTS), 3e-5)
        assert_close(ours["document"], peer.encode_document(TEXTS), 3e-5)
    again = vectors(tmp_path, "--model", merged, "--prompt-name", "query")
    assert_close(again, ours["query"], 3e-5)
    asked = tune("embed", "--adapter", out, "--text", ASKED)["embedding"]
    assert_close(asked, json.loads(run_snippet(out, capsys)[0]), 3e-5)


@pytest.mark.parametrize(
    ("model", "flags"), [(MINI, "--dora"), (TINY / "several/model", "--problem-type multi-label")]
)
def test_a_pooled_classifier_loads_only_with_its_pooling(model, flags, tmp_path, capsys):
    out = train(model, DATA / "remarks.csv", f"--task classify {flags}", tmp_path / "out")
    rows = tune_lines("predict", "--adapter", out, "--data", texts_file(tmp_path))
    labels = tune("inspect", out)["labels"]
    ours = [[row["scores"][label] for label in labels] for row in rows]
    for folder in [out, merged := merge(out)]:
        logits = in_f32(folder).encode(TEXTS, convert_to_tensor=True)
        assert_close(ours, logits.softmax(-1) if model == MINI else logits.sigmoid(), 1e-4)
    # The stock class must not put the head behind another pooling.
    stock = AutoModelForSequenceClassification.from_pretrained
    assert "classifier.weight" in stock(merged, output_loading_info=True)[1]["missing_keys"]
    with pytest.raises(NoMatchingPeftModuleError):
        stock(out, num_labels=len(labels))
    asked = tune("predict", "--adapter", out, "--text", ASKED)
    printed = run_snippet(out, capsys)[0]
    assert printed == (asked.get("label") or str(sorted(asked["labels"])))


def test_a_real_classifiers_scores(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = tune_lines("predict", "--model", model, "--data", texts_file(tmp_path))
    theirs = pipeline("text-classification", model)(TEXTS, top_k=None, truncation=True)
    for row, found in zip(rows, theirs, strict=True):
        assert row["scores"] == pytest.approx({it["label"]: it["score"] for it in found}, abs=1e-5)


def test_a_reranker_scores_as_it_is_and_after_training(tmp_path, capsys):
    data = write_jsonl(tmp_path / "pairs.jsonl", [{"query": a, "passage": b} for a, b in PAIRS])

    def scores(*flags):
        return [row["score"] for row in tune_lines("predict", *flags, "--data", data)]

    before = scores("--model", RANKER)
    assert_close(before, in_f32(RANKER, CrossEncoder).predict(PAIRS), 1e-4)
    out = train(RANKER, DATA / "relevance.jsonl", "--dora", tmp_path / "out")
    after = scores("--adapter", out)
    assert after != pytest.approx(before, abs=0.01)
    for folder in [out, merge(out)]:
        assert_close(after, in_f32(folder, CrossEncoder).predict(PAIRS), 1e-4)
    asked = tune("predict", "--adapter", out, "--text", ASKED, "--text-pair", ASKED)["score"]
    assert float(run_snippet(out, capsys)[0]) == pytest.approx(asked, abs=1e-4)


def assert_same_entities(rows, tagger, texts):
    theirs = tagger(texts, aggregation_strategy="first")
    assert sum(map(len, theirs)) >= 4
    for row, found in zip(rows, theirs, strict=True):
        ours = row["entities"]
        spans = [(it["label"], it["start"], it["end"]) for it in ours]
        assert spans == [(it["entity_group"], it["start"], it["end"]) for it in found]
        scores = [float(it["score"]) for it in found]
        assert [it["score"] for it in ours] == pytest.approx(scores, abs=1e-4)


def test_a_real_taggers_entities(tmp_path):
    rows = tune_lines("predict", "--model", NER, "--data", texts_file(tmp_path))
    assert_same_entities(rows[:-1], pipeline("ner", NER), TEXTS[:-1])
    # That is more than the model's context.
    assert [it["text"] for it in rows[-1]["entities"]] == ["Tipperary"] * 90


def test_a_trained_tagger_loads_and_is_scored_as_by_seqeval(tmp_path, capsys):
    out = train(MINI, DATA / "orders.conll", "--task tag", tmp_path / "out")
    blocks = (DATA / "orders.conll").read_text().strip().split("\n\n")[:30]
    words, truths = ([[it.split()[at] for it in b.split("\n")] for b in blocks] for at in [0, 1])
    # Some wrong tags, so that no score is perfect.
    truths[::4] = [own[::-1] for own in truths[::4]]
    texts, tags = [" ".join(own) for own in words], tune("inspect", out)["labels"]
    peft = load_strictly(
        lambda: AutoPeftModelForTokenClassification.from_pretrained(
            out, id2label=dict(enumerate(tags))
        ),
        out,
    )
    rows = tune_lines("predict", "--adapter", out, "--data", texts_file(tmp_path, texts))
    tokenizer = AutoTokenizer.from_pretrained(MINI)
    assert_same_entities(rows, pipeline("ner", peft, tokenizer=tokenizer), texts)
    assert_same_entities(rows, pipeline("ner", str(merge(out))), texts)
    asked = tune("predict", "--adapter", out, "--text", ASKED)["entities"]
    spans = [(it["label"], it["start"], it["end"]) for it in asked]
    assert run_snippet(out, capsys)[0] == str(spans)

    def guess(own):
        inputs = tokenizer(own, is_split_into_words=True, return_tensors="pt")
        best = peft(**inputs).logits[0].argmax(-1)
        return [tags[best[inputs.word_to_tokens(at).start]] for at in range(len(own))]

    rows = [{"tokens": own, "tags": truth} for own, truth in zip(words, truths, strict=True)]
    ours = tune("eval", "--adapter", out, "--data", write_jsonl(tmp_path / "eval.jsonl", rows))
    for name in ["precision", "recall", "f1"]:
        theirs = getattr(seqeval, f"{name}_score")(truths, list(map(guess, words)))
        assert 0 < theirs < 1 and ours[name] == pytest.approx(theirs)


def test_scores_by_class_are_those_of_scikit_learn(tmp_path):
    data = DATA / "remarks.csv"
    out = tmp_path / "out"
    tune("train", "--model", TINY / "several/model", "--data", data, "--steps", 1, "--out", out)
    rows = tune_lines("predict", "--adapter", out, "--data", data)
    truths, guesses = ([row[key] for row in rows] for key in ["input_label", "label"])
    ours = tune("eval", "--adapter", out, "--data", data)
    theirs = metrics.classification_report(truths, guesses, output_dict=True)
    assert 0.4 < theirs["accuracy"] < 1
    for own in ours["classes"]:
        found = [own[key] for key in ["precision", "recall", "f1", "support"]]
        assert found == pytest.approx(list(theirs[own["label"]].values()))
    worst = ours["confusions"][0]
    pairs = list(zip(truths, guesses, strict=True))
    assert worst["count"] == pairs.count((worst["label"], worst["predicted"]))
