//! What users do with each kind of file.

use std::path::Path;
use std::sync::LazyLock;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::{Dataset, Example, Labels, ReadOptions, TextExample, Texts};
use candle_tune::generate::{self, GenerateConfig};
use candle_tune::lora::{self, LoraConfig};
use candle_tune::merge::{MergeOptions, Merged};
use candle_tune::prompt::{ChatTemplate, PromptFormat, Request};
use candle_tune::train::{FitOptions, Model, RunFolder, TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, Classifier, LoadOptions, Result, Tokenizer};

use crate::fixture;

pub type Use = fn(&Path) -> Result<()>;

pub fn named(name: &str) -> Use {
    match name {
        "data" => data,
        "prompt" => prompt,
        "chat" => chat,
        "tokenizer" => tokenizer,
        "model" => model,
        "adapter" => adapter,
        "run" => run,
        _ => panic!("there is no use `{name}`"),
    }
}

static CHATS: LazyLock<Tokenizer> =
    LazyLock::new(|| Checkpoint::open(fixture("chats/qwen")).unwrap().tokenizer().unwrap());

fn folder(file: &Path) -> &Path {
    file.parent().unwrap()
}

fn data(file: &Path) -> Result<()> {
    let _ = Texts::from_file(file).and_then(|texts| Labels::of(&texts.tokenize(&CHATS)?));
    let options = ReadOptions::new().skip_bad_rows(true);
    Dataset::from_file_with(file, options)?.tokenize(&CHATS).map(drop)
}

fn ask(format: &PromptFormat, tokenizer: &Tokenizer) -> Result<()> {
    format.prompt(tokenizer, &Request::new().text("the cat")).map(drop)
}

fn prompt(file: &Path) -> Result<()> {
    let options = ReadOptions::new().prompt_template(std::fs::read_to_string(file)?);
    let rows = Dataset::from_file_with(fixture("stored/0.1/rows.csv"), options)?;
    rows.tokenize(&CHATS)?.prompt_format().map_or(Ok(()), |format| ask(format, &CHATS))
}

fn chat(file: &Path) -> Result<()> {
    let template = ChatTemplate::from_file(file)?;
    let _ = ask(&PromptFormat::new().chat(template.clone()), &CHATS);
    let options = ReadOptions::new().chat_template(template).skip_bad_rows(true);
    Dataset::from_file_with(fixture("chats/tools.jsonl"), options)?.tokenize(&CHATS).map(drop)
}

fn tokenizer(file: &Path) -> Result<()> {
    let tokenizer = Checkpoint::open(folder(file))?.tokenizer()?;
    tokenizer.decode(&tokenizer.encode("The café's 2 cats\n猫")?)?;
    Texts::from_pairs([("the cat", "sat")]).tokenize(&tokenizer)?;
    let template = ChatTemplate::of(&tokenizer)?.unwrap_or_else(ChatTemplate::plain);
    ask(&PromptFormat::new().chat(template), &tokenizer)
}

const IDS: [u32; 4] = [3, 14, 15, 9];

fn step<M: Model>(model: &mut M, example: M::Example) -> Result<()> {
    Trainer::new(TrainConfig::new()).fit(model, &[example]).map(drop)
}

fn text() -> TextExample {
    TextExample::new(IDS.into()).with_label(0)
}

fn model(file: &Path) -> Result<()> {
    let base = Checkpoint::open(folder(file))?;
    LoadOptions::new().weight_bytes(&base)?;
    if base.is_for_classification() {
        let mut model = Classifier::load(&base, LoadOptions::new())?;
        lora::inject(&mut model, &LoraConfig::new(1))?;
        return step(&mut model, text());
    }
    let mut model = CausalLm::load(&base, LoadOptions::new())?;
    lora::inject(&mut model, &LoraConfig::new(1))?;
    step(&mut model, Example::new(IDS.into()))?;
    generate::text(&model, &base.tokenizer()?, "the", &GenerateConfig::new().max_tokens(2))
        .map(drop)
}

fn adapter(file: &Path) -> Result<()> {
    let (folder, out) = (folder(file), tempfile::tempdir()?);
    let info = adapter::inspect(folder)?;
    let _ = format!("{info:#}");
    let base = Checkpoint::open(std::env::var("FUZZ_BASE").expect("fuzz/run sets it"))?;
    let _ = adapter::export_gguf(&base, folder, out.path().join("adapter.gguf"));
    let _ = Merged::open(&base, folder, MergeOptions::new().on_other_base(true))
        .and_then(|merged| merged.save(out.path().join("merged")));
    if let Some(format) = &info.prompt_format {
        let _ = ask(format, &adapter::tokenizer(&base, folder)?);
    }
    if info.is_classifier {
        let mut model = Classifier::load(&base, info.load_options())?;
        adapter::load_on_other_base(&mut model, folder)?;
        model.predict(&[text()])?;
        return adapter::save(&model, out.path(), SaveOptions::new()).map(drop);
    }
    let mut model = CausalLm::load(&base, info.load_options())?;
    adapter::load_on_other_base(&mut model, folder)?;
    step(&mut model, Example::new(IDS.into()))?;
    adapter::save(&model, out.path(), SaveOptions::new()).map(drop)
}

/// Resuming changes the folder, so each try takes a new one around the checkpoint.
fn run(file: &Path) -> Result<()> {
    let out = tempfile::tempdir()?;
    let checkpoint = out.path().join("checkpoints/step-3");
    std::fs::create_dir_all(&checkpoint)?;
    for entry in std::fs::read_dir(folder(file))? {
        let entry = entry?;
        std::fs::copy(entry.path(), checkpoint.join(entry.file_name()))?;
    }
    let base = Checkpoint::open(fixture("stored/0.1/example/llama"))?;
    let mut model = CausalLm::load(&base, LoadOptions::new())?;
    let (mut folder, data) = (RunFolder::resume(out.path())?, [Example::new(IDS.into())]);
    let options = FitOptions::new().folder(&mut folder).eval_data(&data);
    let config = TrainConfig::new().steps(5).eval_every(1).early_stopping(3);
    Trainer::new(config).fit_with(&mut model, &data, options).map(drop)
}
