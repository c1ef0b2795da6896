//! Answers many prompts side by side. A sequence that ends makes room for one that waits.

use std::collections::BTreeMap;
use std::fmt;

use super::GenerateConfig;
use super::answer::{Generated, Stop};
use super::sequence::{Sequence, opening};
use crate::engine::kernels::parallel;
use crate::error::Result;
use crate::models::{Past, Session, part_tokens};
use crate::prompt::Prompt;
use crate::{CausalLm, Tokenizer};

/// A cache is allocated for at most so many new tokens, and grows if the answer is longer.
const RESERVED_TOKENS: usize = 8192;

/// The answers to many prompts, in the prompts' order. The work is done as they are asked for, and
/// an error ends it.
///
/// On the CPU's kernels, an answer depends on its prompt, the seed and the prompt's index, and on
/// neither the other prompts nor the [batch size](GenerateConfig::batch_size). A GPU may round a
/// row differently in another batch.
///
/// ```no_run
/// use candle_tune::generate::{Batch, GenerateConfig};
/// use candle_tune::job::Job;
/// use candle_tune::prompt::Request;
///
/// let tuned = Job::new().adapter("out").open()?;
/// let ask = |text| tuned.prompt(&Request::new().text(text));
/// let (prompts, config) = ([ask("Two teas")?, ask("A latte")?], GenerateConfig::new());
/// for answer in Batch::new(tuned.language_model()?, &tuned.tokenizer, &prompts, &config)? {
///     println!("{}", answer?.text);
/// }
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[must_use]
pub struct Batch<'a> {
    model: &'a CausalLm,
    tokenizer: &'a Tokenizer,
    prompts: &'a [Prompt],
    config: &'a GenerateConfig,
    session: Session<'a>,
    /// How many prompts have joined, and how many answers were given out.
    joined: usize,
    given: usize,
    running: Vec<Sequence<'a>>,
    finished: BTreeMap<usize, Generated>,
    /// If the next prompt repeats the last: what the model has read of it, and the logits after it.
    repeated: Option<(Past, Vec<f32>)>,
}

impl<'a> Batch<'a> {
    /// It refuses at once a prompt that the model cannot read.
    pub fn new(
        model: &'a CausalLm,
        tokenizer: &'a Tokenizer,
        prompts: &'a [Prompt],
        config: &'a GenerateConfig,
    ) -> Result<Self> {
        config.validate()?;
        model.check_tokenizer(tokenizer)?;
        for (prompt, number) in prompts.iter().zip(1..) {
            opening(model, tokenizer, prompt).map_err(|fault| match prompts.len() {
                1 => fault.at("the prompt"),
                _ => fault.at(format_args!("prompt {number}")),
            })?;
        }
        let (session, running, finished) = (Session::new(model), Vec::new(), BTreeMap::new());
        Ok(Self {
            model,
            tokenizer,
            prompts,
            config,
            session,
            joined: 0,
            given: 0,
            running,
            finished,
            repeated: None,
        })
    }

    /// The tokens that a prompt's cache is allocated for.
    fn room(&self, index: usize) -> usize {
        self.prompts[index].ids.len() + self.config.limit().min(RESERVED_TOKENS)
    }

    fn has_place(&self) -> bool {
        if let Some(size) = self.config.batch_size {
            return self.running.len() < size;
        }
        let members = self.running.iter().map(|sequence| sequence.index).chain([self.joined]);
        let bytes: usize = members.map(|index| self.session.bytes(self.room(index))).sum();
        let fits = bytes <= self.config.cache_bytes;
        self.running.is_empty() || (fits && self.running.len() < self.session.batch_size())
    }

    /// Lets waiting prompts join, and adds a token to each answer.
    pub(crate) fn step(&mut self) -> Result<()> {
        let Self { model, tokenizer, prompts, config, .. } = *self;
        // Reading many prompts at once is no faster, and the caller could not stop meanwhile.
        let (most, mut tokens) = (part_tokens(None, model.backend()), 0);
        while self.joined < prompts.len() && tokens < most && self.has_place() {
            tokens += if self.repeated.is_some() { 0 } else { prompts[self.joined].ids.len() };
            let (index, past) = (self.joined, self.session.start(self.room(self.joined)));
            let mut sequence =
                Sequence::new(model, tokenizer, (index, &prompts[index]), config, past)?;
            self.joined += 1;
            if config.limit() == 0 {
                self.finished.insert(index, sequence.finish(Stop::MaxTokens)?);
            } else if let Some(logits) = self.read_once(&mut sequence)? {
                let stop = sequence.advance(logits, config)?;
                self.place(sequence, stop)?;
            } else {
                self.running.push(sequence);
            }
        }
        let mut unread = Vec::from_iter(self.running.iter_mut().map(Sequence::unread));
        let logits = self.session.feed(&mut unread)?;
        let stops = parallel::map(self.running.iter_mut().zip(logits), |(sequence, logits)| {
            sequence.advance(logits, config)
        });
        for (sequence, stop) in std::mem::take(&mut self.running).into_iter().zip(stops) {
            self.place(sequence, stop?)?;
        }
        Ok(())
    }

    /// The logits after a prompt that comes several times in a row, which the model reads only once.
    fn read_once(&mut self, sequence: &mut Sequence<'a>) -> Result<Option<Vec<f32>>> {
        let own = &self.prompts[sequence.index];
        let comes_again = self.prompts.get(sequence.index + 1).is_some_and(|it| it.ids == own.ids);
        let logits;
        match self.repeated.take() {
            Some(read) => (sequence.past, logits) = read,
            None if comes_again => logits = self.session.feed(&mut [sequence.unread()])?.remove(0),
            None => return Ok(None),
        }
        if comes_again {
            self.repeated = Some((sequence.past.fork()?, logits.clone()));
        }
        Ok(Some(logits))
    }

    /// Among the running or the finished.
    fn place(&mut self, sequence: Sequence<'a>, stop: Option<Stop>) -> Result<()> {
        match stop.or(self.session.is_full(&sequence.past).then_some(Stop::ContextFull)) {
            Some(stop) => _ = self.finished.insert(sequence.index, sequence.finish(stop)?),
            None => self.running.push(sequence),
        }
        Ok(())
    }

    /// The next answer in order, if it has ended.
    pub(crate) fn take_finished(&mut self) -> Option<Generated> {
        self.finished.remove(&self.given).inspect(|_| self.given += 1)
    }

    /// What is certain of the first answer that has not ended.
    pub(super) fn settled(&self) -> &str {
        self.running.first().map_or("", |sequence| sequence.answer.settled())
    }
}

impl Iterator for Batch<'_> {
    type Item = Result<Generated>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.given < self.prompts.len() {
            if let Some(generated) = self.take_finished() {
                return Some(Ok(generated));
            } else if let Err(fault) = self.step() {
                self.given = self.prompts.len();
                return Some(Err(fault));
            }
        }
        None
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prompts, given) = (&self.prompts.len(), &self.given);
        f.debug_struct("Batch")
            .field("prompts", prompts)
            .field("given", given)
            .finish_non_exhaustive()
    }
}
