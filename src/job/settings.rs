//! Every setting, once. A line here is a setter, a key of a settings file and a flag.

use std::ffi::OsString;
use std::path::PathBuf;

use candle_core::DType;

use super::builder::Job;
use super::setting::{Field, Role, Setting, settings};
use super::values::{
    self, AlphaPattern, Blocks, Form, Method, RankPattern, RewardName, Split, Task, Word,
};
use crate::Pooling;
use crate::adapter::EmbeddingPolicy;
use crate::data::ProblemType;
use crate::error::{Result, ensure, error};
use crate::lora::{Bias, Init, Targets};
use crate::objective::DpoLoss;
use crate::train::Schedule;
use crate::wording::option;

const NEW_ADAPTER: &str = "New adapter (not with `.adapter(..)`)";
const START: &str = "Start (not with `.adapter(..)`)";

settings! {
    "Options" => {
        /// A TOML file of settings, such as `rank = 16`; those given here take precedence.
        Local #[expect(dead_code, reason = "it is read before the others are parsed")] config: Option<PathBuf>, "FILE";
    }
    "Model" => {
        /// A hub id, a folder or a GGUF file. Default: the adapter's base model.
        Stored model: Option<PathBuf>, "ID|DIR";
        /// The model's branch, tag or commit on the hub.
        Stored revision: Option<String>;
        /// An adapter to load: a folder, or OWNER/NAME or OWNER/NAME@REVISION on the hub.
        Stored adapter: Option<PathBuf>, "ID|DIR";
        /// Use the adapter even if the base's weights or config differ from those in training.
        Stored allow_other_base: bool;
        /// Quantize the model's linear layers while loading. Default: as for the adapter, or none.
        Pinned quantize: Option<Method>, "METHOD";
        /// Layers or blocks to leave as they are, such as down_proj,layers.0.
        Pinned quantize_skip: Vec<String>, "A,B" by name;
        /// Heads or embeddings to quantize too, such as lm_head.
        Pinned quantize_include: Vec<String>, "A,B" by name;
        /// Keep the scales of 4-bit blocks in f32.
        Pinned no_double_quant: bool;
        /// Where to compute: auto (a GPU if there is one), cpu, cuda, cuda:N or metal.
        Stored device: String = "auto" by device;
        /// The precision. Default: bf16 on a GPU; the CPU trains with 16-bit products, and does all else in f32.
        Stored dtype: Option<DType>, "TYPE";
        /// Use candle's tensor operations in place of our kernels, as Metal does; slow, for checking.
        Stored portable: bool;
        /// What the model does. Default: what the adapter or the model is for.
        Pinned task: Option<Task>;
        /// A classifier's labels, in the order of its outputs; for a tagger, the names of tags that are numbers. Default: the adapter's, the model's or the training data's.
        Pinned labels: Vec<String>, "A,B";
    }
    "Data" => {
        /// JSON, JSON Lines, CSV, TSV, Parquet or text files, perhaps in gzip, or hf://datasets/OWNER/NAME/FILE. Their columns decide their form.
        Stored data: Vec<PathBuf>, "FILE";
        /// The column of texts to learn whole, to classify, to embed or to tag.
        Pinned text_column: Option<String>, "NAME";
        /// Columns, or keys of messages, to read as if they were not there.
        Stored ignore_columns: Vec<String>, "A,B" by name;
        /// The encoding of text files, such as windows-1250 or shift_jis. Default: UTF-8, or what a byte order mark says.
        Stored encoding: Option<String>, "NAME";
        /// Cut every example to this many tokens. Default: cut no chat or completion; 1024 for a window of text or a text to classify; an embedder's own length.
        Pinned max_length: Option<usize>, "TOKENS";
        /// Leave out and count the rows that cannot be read, rather than stop at the first.
        Stored skip_bad_rows: bool;
        /// The column of prompts, which are read but not learned.
        Pinned prompt_column: Option<String>, "NAME";
        /// Make each prompt from columns instead, as in "Q: {question}\n".
        Pinned prompt_template: Option<String>, "TEXT";
        /// The column of completions, which follow their prompts with nothing in between; for GRPO, that of the right answers.
        Pinned completion_column: Option<String>, "NAME";
        /// The column of conversations, in OpenAI's or ShareGPT's form.
        Pinned messages_column: Option<String>, "NAME";
        /// Make each prompt a user's message, and its completion the reply. Default: for a chat model, and for Alpaca's rows.
        Pinned chat: bool;
        /// Use no chat template: join each prompt and its completion as given.
        Pinned no_chat: bool;
        /// A Jinja file, `chatml` or `plain`, in place of the model's chat template; it implies `.chat(true)`.
        Stored chat_template: Option<PathBuf>, "FILE|chatml|plain";
        /// A JSON file of the tools that the model may call, or `none`; rows keep their own. Default: those that all of the adapter's training rows had.
        Stored tools: Option<PathBuf>, "FILE|none";
        /// The day for a chat template that prints the date. Default: today.
        Pinned template_date: Option<String>, "YYYY-MM-DD";
        /// For a classifier or an embedder, the column of each pair's second text.
        Pinned text_pair_column: Option<String>, "NAME";
        /// The column of labels, scores, tags or spans.
        Pinned label_column: Option<String>, "NAME";
        /// Each file's share of the examples; small files repeat. Default: every example once.
        Pinned weights: Vec<f64>, "A,B";
        /// Hold out this share or this number of the examples to evaluate on, chosen by `.seed(..)`; 0 holds out none. Default: of 100 rows or more, a tenth, up to 200; for a classifier only from 20 rows a label.
        Pinned eval_split: Option<Split>, "SHARE|N";
        /// Files like `.data(..)`, to measure on before and after.
        Stored eval_data: Vec<PathBuf>, "FILE";
    }
    "Output" => {
        /// The folder for the adapter, its checkpoints and the report.
        Local out: Option<PathBuf>, "DIR";
        /// Go on from the newest checkpoint in `.out(..)`, if there is one; unless `.model(..)` and `.data(..)` are given, with that run's settings.
        Local resume: bool;
        /// Replace an adapter or a run that is already in `.out(..)`.
        Local overwrite: bool;
        /// Write a checkpoint after every so many steps. Default: every ten minutes.
        Stored save_every: Option<usize>, "STEPS" by count;
        /// How many checkpoints to keep.
        Stored keep_checkpoints: usize = "2", "N" by count;
        /// When the adapter holds the token embedding and the head.
        Stored save_embeddings: EmbeddingPolicy = "auto", "POLICY";
        /// Show the answers to so many examples, before and after; only if this is given are they also written into `.out(..)`.
        Stored samples: usize = "2", "N";
        /// After training, score the answers of the base and the adapter to so many held-out rows; 0 turns that off.
        Stored score_rows: usize = "48", "N";
        /// Stop answering those rows after so many seconds.
        Stored score_seconds: usize = "60", "SECONDS" by count;
        /// List every layer that gets an adapter, and CorDA's figures for each.
        Local show_plan: bool;
    }
    NEW_ADAPTER => {
        /// The inner size of the update. Default: 16, or more for millions of tokens.
        Pinned rank: usize or "8", "R";
        /// The update is scaled by alpha / rank. Default: twice the rank.
        Pinned alpha: Option<f64>;
        /// Dropout on the adapter's input.
        Pinned dropout: f64 = "0", "P";
        /// Scale by alpha / sqrt(rank) instead.
        Pinned rslora: bool;
        /// Also train the length of each output's weights (DoRA).
        Pinned dora: bool;
        /// The layers to adapt. Default: all-linear; `default` is PEFT's choice, the projections of queries and values.
        Pinned targets: Option<Targets>, "all-linear|default|A,B|regex:RE";
        /// Layers to leave out.
        Pinned exclude: Option<Targets>, "A,B|regex:RE";
        /// Adapt only these blocks, such as 0,4-7.
        Pinned layers: Vec<Blocks>, "LIST";
        /// Other ranks for matching layers.
        Pinned rank_pattern: Vec<RankPattern>, "PATTERN=R";
        /// Other alphas for matching layers.
        Pinned alpha_pattern: Vec<AlphaPattern>, "PATTERN=ALPHA";
        /// Layers or blocks to train fully, without factors.
        Pinned train_fully: Vec<String>, "A,B" by name;
        /// Which biases to train.
        Pinned bias: Bias = "none";
        /// Train all norms and biases.
        Pinned train_vectors: bool;
        /// Add these tokens to the vocabulary, and train their rows.
        Pinned add_tokens: Vec<String>, "A,B" by name;
        /// What a classifier's head reads. Default: sentence for single texts on a model of sentence-transformers, and otherwise stock.
        Pinned pooling: Option<Pooling>, "KIND";
    }
    START => {
        /// How the factors start.
        Pinned init: Init = "default";
        /// The rounds of pissa-randomized. Default: 4.
        Pinned pissa_iterations: Option<usize>, "N" by rounds;
        /// CorDA's data: for corda-kpm, a sample of what the model should keep. Default: `.data(..)`.
        Stored calibration_data: Option<PathBuf>, "FILE";
        /// How many tokens of it to take. Default: four per input of the widest target.
        Pinned calibration_tokens: Option<usize>, "N|all" by tokens;
        /// GiB of memory for CorDA; with less it reads the data more often. Default: 1.
        Stored calibration_memory: Option<f64>, "GIB" by gibibytes;
    }
    "Training" => {
        /// The highest learning rate. Default: from the model's size, the data, alpha and the initializer.
        Pinned lr: f64 or "2e-4", "RATE";
        /// B learns at this multiple of the rate (LoRA+).
        Pinned lr_ratio: f64 = "1", "RATIO";
        /// How the rate moves after the warm-up.
        Pinned schedule: Schedule = "linear";
        /// The power of the polynomial schedule. Default: 1.
        Pinned power: Option<f64>;
        /// Steps over which the rate rises from zero. Default: 5% of the run, up to 100.
        Pinned warmup: usize or "0", "STEPS" by warmup;
        /// Passes over the data. Default: from the amount of data.
        Pinned epochs: usize or "1", "N" by count;
        /// Optimizer steps; overrides `.epochs(..)`, and repeats the data as needed.
        Pinned steps: Option<usize>, "N" by count;
        /// Examples in a batch; for DPO pairs, and for GRPO prompts. Default: 4 to 32, from the task and the amount of data.
        Pinned batch_size: usize or "8", "N" by count;
        /// Batches in one optimizer step.
        Pinned grad_accum: usize = "1", "N" by count;
        /// AdamW's weight decay, which spares biases and norms.
        Pinned weight_decay: f64 = "0", "DECAY";
        /// Clip gradients to this norm; 0 turns clipping off.
        Pinned max_grad_norm: f64 = "1", "NORM";
        /// Replace the model's own dropout, such as GPT-2's 0.1.
        Pinned model_dropout: Option<f64>, "P";
        /// Compute each block again in the backward pass, to save memory. Default: only if the run would not fit otherwise.
        Stored gradient_checkpointing: bool;
        /// The most tokens of a batch that a language model, an embedder or a tagger takes at once. Default: 768 on the CPU, or more for a small embedder; on a GPU 4096, or fewer if the run would not fit.
        Stored micro_batch_tokens: Option<usize>, "N" by count;
        /// Also evaluate after every so many steps. Default: up to ten times in a language model's run.
        Pinned eval_every: Option<usize>, "STEPS" by count;
        /// End with the adapter that had the lowest evaluation loss, not the last. Default: on if a language model's run has chosen several epochs itself.
        Pinned keep_best: bool;
        /// Stop after so many evaluations in a row without a new lowest loss; it implies `.keep_best(true)`.
        Pinned early_stopping: Option<usize>, "N" by count;
        /// Do not train the tokens of a chat template that the model has never learned; its answers may then not stop.
        Pinned freeze_tokens: bool;
        /// Take the examples in the order of the files, as for a curriculum.
        Pinned no_shuffle: bool;
        /// Seed of the adapter's start, the split and order of the data, and the dropout.
        Pinned seed: u64 = "0", "N";
        /// Fit the run's estimated memory into this many GiB, or refuse it. Default: what the GPU has free, or on the CPU the memory of the machine or its container.
        Local max_memory: Option<f64>, "GIB" by gibibytes;
    }
    "Classifiers and embeddings" => {
        /// What a classifier gives a text. Default: what the adapter or a head with one output gives, or else what the labels suggest.
        Pinned problem_type: Option<ProblemType>, "TYPE";
        /// Weigh the loss of each label's rows: `balanced`, or as in spam=5,urgent=2, where other labels have 1.
        Pinned class_weights: Vec<String>, "balanced|A=W,B=W" by name;
        /// New labels for the classifier of `.adapter(..)`; the data needs rows of the old ones too.
        Pinned add_labels: Vec<String>, "A,B" by name;
        /// For embeddings, the factor on each cosine. Default: 20.
        Pinned scale: Option<f64>, "S";
        /// Also train embeddings to be cut to these sizes, such as 256,64.
        Pinned matryoshka: Vec<usize>, "A,B" by count;
        /// The text before each anchor, such as "query: ". Default: the model's prompt `query`.
        Pinned query_prompt: Option<String>, "TEXT";
        /// The text before each positive and negative. Default: the model's prompt `document`.
        Pinned document_prompt: Option<String>, "TEXT";
    }
    "Preferences and rewards" => {
        /// How closely the model is held to what it was. Default: 0.1 for DPO and KTO; 0 for GRPO, which then has no KL term.
        Pinned beta: Option<f64>, "B";
        /// DPO's loss. Default: sigmoid.
        Pinned loss_type: Option<DpoLoss>, "LOSS";
        /// For DPO, the share of the pairs that are thought to be the wrong way round. Default: 0.
        Pinned label_smoothing: Option<f64>, "SHARE";
        /// For DPO, the weight of a supervised loss on the chosen replies. Default: 0.
        Pinned sft_weight: Option<f64>, "WEIGHT";
        /// For KTO, the weight of a good reply. Default: 1, or more if those are far fewer than the bad.
        Pinned desirable_weight: Option<f64>, "WEIGHT";
        /// For KTO, the weight of a bad reply. Default: likewise.
        Pinned undesirable_weight: Option<f64>, "WEIGHT";
        /// For GRPO: exact-match, final-number, regex:PATTERN, valid-json or length:TOKENS.
        Pinned reward: Vec<RewardName>, "NAME";
        /// A program with its arguments, which reads a row and its `completion` as a line of JSON, and prints a number; no shell runs it.
        Stored reward_command: Option<String>, "COMMAND";
        /// The weight of each `.reward(..)`, and last that of the command. Default: 1 for each.
        Pinned reward_weights: Vec<f64>, "A,B";
        /// End the run if the command takes so many seconds over one completion. Default: 60.
        Stored reward_timeout: Option<usize>, "SECONDS" by count;
        /// For GRPO, the completions of each prompt. Default: 8.
        Pinned generations: Option<usize>, "N" by count;
        /// For GRPO, the most tokens of a completion. Default: 512.
        Pinned max_tokens: Option<usize>, "N" by count;
        /// For GRPO, the temperature of the sampling. Default: 1.
        Pinned temperature: Option<f64>, "T";
        /// For GRPO, the steps on each sample of completions. Default: 1.
        Pinned iterations: Option<usize>, "N" by count;
        /// Over those steps, a token stops learning once its probability has moved by this share. Default: 0.2.
        Pinned epsilon: Option<f64>, "SHARE";
        /// Another share for a probability that rises. Default: `.epsilon(..)`.
        Pinned epsilon_high: Option<f64>, "SHARE";
    }
    "Several ranks" => {
        /// Under mpirun or srun, join no other ranks, as for a sweep of separate runs.
        Local alone: bool;
        /// End the job if a rank keeps the others waiting so many seconds.
        Local rank_timeout: usize = "1800", "SECONDS" by count;
    }
}

const CONFLICTS: [(&str, &str); 4] = [
    ("no_chat", "chat"),
    ("no_chat", "chat_template"),
    ("resume", "overwrite"),
    ("show_plan", "adapter"),
];
/// In a run, the first needs one of the others.
const NEEDS: [(&str, &[&str]); 5] = [
    ("eval_every", &["eval_data", "eval_split"]),
    ("keep_best", &["eval_data", "eval_split"]),
    ("early_stopping", &["eval_data", "eval_split"]),
    ("keep_best", &["eval_every"]),
    ("early_stopping", &["eval_every"]),
];

impl Setting {
    /// The setting with this name or key.
    pub fn find(key: &str) -> Option<&'static Self> {
        let name = key.replace('-', "_").replace("modules_to_save", "train_fully");
        Job::SETTINGS.iter().find(|setting| setting.name == name)
    }

    pub(super) fn is_for_new_adapters(&self) -> bool {
        [NEW_ADAPTER, START].contains(&self.group)
    }
}

impl Job {
    /// Gives the setting with this name or key as words, one for each value, as in
    /// `set("layers", ["0", "4-7"])`. A switch takes `true` or `false`.
    pub fn set(
        mut self,
        key: &str,
        words: impl IntoIterator<Item: Into<OsString>>,
    ) -> Result<Self> {
        let known =
            Setting::find(key).ok_or_else(|| error!(Config, "there is no setting `{key}`"))?;
        let mut words = Vec::from_iter(words.into_iter().map(Into::<OsString>::into));
        words.retain(|word| known.form != Form::Switch || word != "false");
        let is_one = words.len() < 2 || ![Form::Switch, Form::One].contains(&known.form);
        ensure!(is_one, Config, "{} takes one value", option(known.name));
        self.given.insert(known.name, words);
        Ok(self)
    }

    /// Refuses a value that cannot be parsed, and settings that contradict each other. It sees a
    /// file's settings only after [`read_file`](Self::read_file).
    pub fn validate(&self) -> Result<()> {
        let is_a_run = self.parsed()?.out.is_some();
        let new = Self::SETTINGS.iter().filter(|setting| is_a_run && setting.is_for_new_adapters());
        for (one, other) in new.map(|setting| (setting.name, "adapter")).chain(CONFLICTS) {
            let are_both = self.has(one) && self.has(other);
            ensure!(!are_both, Config, "{} cannot be used with {}", option(one), option(other));
        }
        let are_both = self.has("eval_data") && self.holds_out();
        ensure!(!are_both, Config, "`.eval_data(..)` cannot be used with `.eval_split(..)`");
        Ok(())
    }

    fn holds_out(&self) -> bool {
        self.get("eval_split").iter().any(|word| word != "0")
    }

    /// For a run that has made its choices.
    pub(super) fn check_needs(&self) -> Result<()> {
        let has =
            |name: &&str| if *name == "eval_split" { self.holds_out() } else { self.has(name) };
        for (name, needed) in NEEDS {
            let is_met = !self.has(name) || needed.iter().any(has);
            let needed = Vec::from_iter(needed.iter().map(|name| option(name)));
            ensure!(is_met, Config, "{} needs {}", option(name), needed.join(" or "));
        }
        Ok(())
    }
}
