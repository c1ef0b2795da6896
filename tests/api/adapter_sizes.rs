//! What an adapter's file holds under each policy, to the byte.

use candle_tune::adapter::{self, EmbeddingPolicy, Reason, SaveOptions};
use candle_tune::candle_core::{DType, Device, Tensor};
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::nn::{Embedding, Layer, LayerMut, Linear, ModelInfo, ModuleTree};
use candle_tune::{CausalLm, Result};

use crate::support::*;
use crate::trained::extended;

struct Sizes {
    vocabulary: usize,
    hidden: usize,
    queries: usize,
    keys: usize,
    inner: usize,
    blocks: usize,
}

const LLAMA_2_7B: Sizes = Sizes {
    vocabulary: 32_000,
    hidden: 4096,
    queries: 4096,
    keys: 4096,
    inner: 11_008,
    blocks: 32,
};
const TINY: Sizes =
    Sizes { vocabulary: 283, hidden: 18, queries: 60, keys: 20, inner: 35, blocks: 2 };

impl Sizes {
    /// The values of rank 8 on all seven projections and both ends.
    fn factors(&self) -> usize {
        let block = 7 * self.hidden + 2 * self.queries + 2 * self.keys + 3 * self.inner;
        8 * (self.blocks * block + 2 * (self.vocabulary + self.hidden))
    }

    /// The bytes of both ends in bf16.
    fn ends(&self) -> usize {
        2 * 2 * self.vocabulary * self.hidden
    }
}

fn everywhere() -> LoraConfig {
    LoraConfig::new(8).targets(Targets::Regex(".*_proj|.*embed_tokens|lm_head".into()))
}

/// The walk of Llama-2-7B, in which one layer stands for all of its shape.
struct Shapes {
    embedding: Embedding,
    layers: [Linear; 4],
}

impl ModuleTree for Shapes {
    fn visit(&self, _: &str, visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>) -> Result<()> {
        let [square, up, down, head] = self.layers.each_ref().map(Layer::Linear);
        visitor("model.embed_tokens", Layer::Embedding(&self.embedding))?;
        for block in 0..LLAMA_2_7B.blocks {
            let attention = ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}"), square));
            let mlp = [("gate", up), ("up", up), ("down", down)]
                .map(|(name, layer)| (format!("mlp.{name}"), layer));
            attention.into_iter().chain(mlp).try_for_each(|(name, layer)| {
                visitor(&format!("model.layers.{block}.{name}_proj"), layer)
            })?;
        }
        visitor("lm_head", head)
    }

    fn visit_mut(
        &mut self,
        _: &str,
        _: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
    ) -> Result<()> {
        unreachable!("planning changes nothing")
    }

    fn info(&self) -> ModelInfo {
        ModelInfo::new().head("lm_head")
    }
}

#[test]
fn llama_2_7b_needs_78_mib_and_pefts_rule_adds_500() {
    let Sizes { vocabulary, hidden, inner, .. } = LLAMA_2_7B;
    let zeros = |shape| Tensor::zeros(shape, DType::BF16, &Device::Cpu).unwrap();
    let shapes = [(hidden, hidden), (inner, hidden), (hidden, inner), (vocabulary, hidden)];
    let model = Shapes {
        embedding: Embedding::new(&zeros(shapes[3])).unwrap(),
        layers: shapes.map(|shape| Linear::new(&zeros(shape), None).unwrap()),
    };
    let plan = lora::plan(&model, &everywhere()).unwrap();
    let [auto, targeted] = [EmbeddingPolicy::Auto, EmbeddingPolicy::Targeted]
        .map(|policy| adapter::forecast(&plan, &SaveOptions::new().embeddings(policy)).unwrap());
    assert_eq!([auto.values(), plan.count().trainable, LLAMA_2_7B.factors()], [20_566_016; 3]);
    assert_eq!(auto.bytes(), 4 * 20_566_016);
    assert_eq!([targeted.bytes() - auto.bytes(), LLAMA_2_7B.ends()], [500 << 20; 2]);
    assert_mentions(&auto.to_string(), &["78.5 MiB", "not stored", "lm_head, model.embed_tokens"]);
    assert_mentions(
        &targeted.to_string(),
        &["578.5 MiB", "500.0 MiB", "policy", "lm_head.base_layer.weight"],
    );
}

/// The bytes of the file after its header, which the forecast and the report must both state.
fn saved_bytes(mut model: CausalLm, config: &LoraConfig, policy: EmbeddingPolicy) -> Result<usize> {
    let (folder, options) = (tempfile::tempdir().unwrap(), SaveOptions::new().embeddings(policy));
    let forecast = adapter::forecast(&lora::inject(&mut model, config)?, &options);
    let report = adapter::save(&model, &folder, options);
    assert_eq!(
        forecast.as_ref().ok().map(|report| &report.tensors),
        report.as_ref().ok().map(|report| &report.tensors)
    );
    let report = report.inspect_err(|_| assert!(!adapter::exists(&folder)))?;
    let file = std::fs::read(folder.path().join("adapter_model.safetensors")).unwrap();
    let data = file.len() - 8 - u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    assert_eq!((report.bytes(), report.file_bytes), (data, Some(file.len() as u64)));
    Ok(data)
}

#[test]
fn real_files_follow_the_same_formula() {
    let bytes = |config: &LoraConfig, policy| saved_bytes(base("llama3"), config, policy).unwrap();
    let factors = 4 * TINY.factors();
    for (policy, ends) in [
        (EmbeddingPolicy::Auto, 0),
        (EmbeddingPolicy::Never, 0),
        (EmbeddingPolicy::Targeted, TINY.ends()),
        (EmbeddingPolicy::Always, TINY.ends()),
    ] {
        assert_eq!(bytes(&everywhere(), policy), factors + ends, "{policy:?}");
    }
    let (inside, head) =
        (LoraConfig::new(8), LoraConfig::new(8).targets(Targets::names(["lm_head"])));
    assert_eq!(bytes(&inside, EmbeddingPolicy::Targeted), bytes(&inside, EmbeddingPolicy::Auto));
    assert_eq!(
        bytes(&inside, EmbeddingPolicy::Always),
        bytes(&inside, EmbeddingPolicy::Auto) + TINY.ends()
    );
    assert_eq!(bytes(&head, EmbeddingPolicy::Targeted), 4 * 8 * (283 + 18) + TINY.ends() / 2);
}

#[test]
fn new_tokens_cost_their_rows_and_a_tied_matrix_is_stored_once() {
    let plain = saved_bytes(base("llama"), &LoraConfig::new(8), EmbeddingPolicy::Auto).unwrap();
    let (rows, whole) = (
        LoraConfig::new(8).added_tokens(&extended("llama")),
        LoraConfig::new(8).train_fully(["embed_tokens"]),
    );
    let cases = [
        ("llama", &rows, EmbeddingPolicy::Auto, 4 * 2 * 18),
        ("llama3", &rows, EmbeddingPolicy::Auto, 2 * 4 * 2 * 18),
        ("llama3", &rows, EmbeddingPolicy::Targeted, 2 * 4 * 2 * 18 + 2 * 2 * 285 * 18),
        ("llama", &whole, EmbeddingPolicy::Auto, 4 * 283 * 18),
        ("llama3", &whole, EmbeddingPolicy::Auto, 4 * 283 * 18),
    ];
    for (case, config, policy, more) in cases {
        assert_eq!(
            saved_bytes(base(case), config, policy).unwrap(),
            plain + more,
            "{case}, {policy:?}"
        );
        assert_fails(
            saved_bytes(base(case), config, EmbeddingPolicy::Never),
            &["never", "embed_tokens"],
        );
    }
}

#[test]
fn the_targeted_policy_stores_the_tensors_that_peft_stores() {
    for (case, folder) in
        CASES.map(|case| (case, case)).into_iter().chain([("llama", "trained/resized")])
    {
        let (mut model, folder) = (base(case), fixture(folder).join("adapter"));
        let plan = adapter::load(&mut model, &folder).unwrap();
        let ours =
            adapter::forecast(&plan, &SaveOptions::new().embeddings(EmbeddingPolicy::Targeted))
                .unwrap();
        let shapes = |report: adapter::Report| {
            report.tensors.into_iter().map(|tensor| (tensor.name, tensor.shape)).collect::<Vec<_>>()
        };
        assert_eq!(shapes(ours), shapes(adapter::inspect(folder).unwrap().contents), "{case}");
    }
}

#[test]
fn pefts_tensors_are_explained() {
    let cases = [
        ("llama3", "lm_head.base_layer.weight", Reason::Unchecked),
        ("llama3", "model.embed_tokens.lora_embedding_A", Reason::Factors),
        ("trained/modules", "transformer.h.0.ln_1.bias", Reason::Trained),
        ("trained/modules", "transformer.ln_f.original_module.bias", Reason::Duplicate),
        (
            "trained/tied-rows",
            "model.embed_tokens.token_adapter.trainable_tokens_delta",
            Reason::TokenRows,
        ),
        ("classifiers/roberta", "classifier.out_proj.weight", Reason::Trained),
    ];
    for (case, name, reason) in cases {
        let report = adapter::inspect(fixture(case).join("adapter")).unwrap().contents;
        assert_eq!(
            report.tensors.iter().find(|tensor| tensor.name == name).unwrap().reason,
            reason,
            "{name}"
        );
    }
    let [pickled, safe] = ["pickled/adapter", "gpt2/adapter"]
        .map(|folder| adapter::inspect(fixture(folder)).unwrap().contents.tensors);
    assert_eq!(pickled, safe);
}
