//! Has a language model answer the rows of the data, and scores its answers.

use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::seq::index;
use rand_chacha::ChaCha8Rng;

use super::builder::{Event, Job, note, warning};
use super::settings::Settings;
use crate::data::Examples;
use crate::error::{Result, ensure};
use crate::generate::{Batch, GenerateConfig};
use crate::prompt::PromptFormat;
use crate::score::{Answers, Comparison, Entry, Replies};
use crate::wording::counted;
use crate::{CausalLm, Tokenizer, lora};

/// Answers every reply in `data`.
pub(super) fn answer(
    job: &Job,
    (model, tokenizer): (&CausalLm, &Tokenizer),
    data: &Examples,
    config: &GenerateConfig,
) -> Result<Answers> {
    let format = data.prompt_format().cloned().unwrap_or_default();
    let replies = Replies::of(data, model, tokenizer, &format)?;
    let total = replies.prompts.len();
    ensure!(total > 0 || replies.left_out == 0, Data, "`.max_length(..)` has cut every reply");
    ensure!(
        total > 0,
        Data,
        "the data is {}, and has no replies to compare answers with; name its `.prompt_column(..)` and `.completion_column(..)`",
        data.form()
    );
    warn_of_cut(job, &replies);
    let (config, mut generated) = (replies.limit(config), Vec::new());
    job.send(Event::Answering { done: 0, total });
    for answer in Batch::new(model, tokenizer, &replies.prompts, &config)? {
        generated.push(answer?);
        job.send(Event::Answering { done: generated.len(), total });
    }
    Answers::new(&replies, generated, config.limit(), tokenizer)
}

fn warn_of_cut(job: &Job, Replies { left_out, .. }: &Replies) {
    if *left_out > 0 {
        warning!(
            job,
            "`.max_length(..)` has cut {left_out} of the replies, so they are not scored"
        );
    }
}

/// The scores of the base and of the trained adapter on some held-out rows, if these have replies.
/// The adapter is saved by now, so a failure here is only a warning. The caches of keys and values
/// keep within the `room` that training's activations have left, in bytes.
pub(super) fn after_training(
    settings: &Settings,
    (model, tokenizer): (&CausalLm, &Tokenizer),
    held_out: &Examples,
    format: &PromptFormat,
    room: usize,
) -> Option<Comparison> {
    if settings.score_rows == 0 {
        return None;
    }
    let mut rng = ChaCha8Rng::seed_from_u64(settings.seed);
    // In random order, so that those that are done when the time is up stand for all.
    let mut some = |len: usize| index::sample(&mut rng, len, len.min(settings.score_rows));
    let examples = some(held_out.len()).into_iter().map(|at| &held_out[at]);
    // A model without a tokenizer, which trains on token ids, has no texts to score.
    let replies =
        Replies::of(examples, model, tokenizer, held_out.prompt_format().unwrap_or(format)).ok()?;
    warn_of_cut(&settings.job, &replies);
    let places = some(Some(replies.prompts.len()).filter(|&len| len > 0)?);
    let scored = side_by_side(settings, (model, tokenizer), &replies.pick(places), room);
    scored
        .inspect_err(|fault| warning!(settings.job, "the answers were not scored: {fault}"))
        .ok()?
}

fn side_by_side(
    settings: &Settings,
    (model, tokenizer): (&CausalLm, &Tokenizer),
    replies: &Replies,
    room: usize,
) -> Result<Option<Comparison>> {
    let (job, total, mut base) = (&settings.job, replies.prompts.len(), model.clone());
    lora::set_enabled(&mut base, false)?;
    let config = replies.limit(&GenerateConfig::new()).within(room / 2);
    let batch = |model| Batch::new(model, tokenizer, &replies.prompts, &config);
    // The base cannot read a prompt with the adapter's new tokens.
    let mut sides = Vec::from_iter(batch(&base).ok().map(|batch| ("base", batch, Vec::new())));
    sides.push(("adapter", batch(model)?, Vec::new()));
    // The other ranks wait for this one meanwhile.
    let patience = if job.cluster.size() > 1 { settings.rank_timeout / 2 } else { usize::MAX };
    let allowed = Duration::from_secs(settings.score_seconds.min(patience) as u64);
    let started = Instant::now();
    let done = loop {
        let (_, batch, answers) =
            sides.iter_mut().min_by_key(|side| side.2.len()).expect("one is there");
        job.send(Event::Answering { done: answers.len(), total });
        if answers.len() == total || started.elapsed() >= allowed {
            break answers.len();
        }
        batch.step()?;
        answers.extend(std::iter::from_fn(|| batch.take_finished()));
    };
    if done < total {
        note!(
            job,
            "{done} of {total} held-out rows were answered in the time allowed; `.score_seconds(..)` allows more"
        );
    }
    if done == 0 {
        return Ok(None);
    }
    let entries = sides.into_iter().map(|(name, _, mut generated)| {
        generated.truncate(done);
        Ok(Entry::new(name, Some(Answers::new(replies, generated, config.limit(), tokenizer)?)))
    });
    let comparison = Comparison::new(entries.collect::<Result<_>>()?);
    note!(job, "answers to {}:\n{comparison}", counted(done, "held-out row"));
    Ok(Some(comparison))
}
