//! Loads a run's model, sees that the run fits into memory, and gives the model its adapter.

use std::time::{Duration, Instant};

use super::run::Run;
use crate::adapter::{self, SaveOptions};
use crate::corda::{self, Calibration};
use crate::error::Result;
use crate::job::builder::{Event, note, warning, with};
use crate::job::data::TrainingData;
use crate::job::file::left_in;
use crate::job::memory::{GIB, Needs, Weights};
use crate::job::samples::spelled;
use crate::job::task::{Base, Learner};
use crate::lora::{self, Init, LoraConfig, Plan};
use crate::train::{RunFolder, TrainConfig};
use crate::{Backend, LoadOptions};

impl<T: Learner> Run<'_, T> {
    /// The model with its adapter. A resumed run gets the adapter from its folder later. `training`
    /// is changed if it would not fit into memory.
    pub(super) fn model(
        &mut self,
        backend: &Backend,
        folder: &RunFolder,
        training: &mut TrainConfig,
    ) -> Result<T> {
        let (sources, settings, job) = (self.sources, &self.settings, &self.settings.job);
        let is_resumed = self.resumed_at.is_some();
        let own_data = settings.calibration_data.as_ref().filter(|_| !is_resumed);
        let own_data = own_data.map(|path| self.reader.read_other::<T>(path)).transpose()?;
        if settings.init == Init::CordaKpm && own_data.is_none() && !is_resumed {
            warning!(
                job,
                "corda-kpm protects what the model does on its calibration data, which is now the training data; give `.calibration_data(..)`"
            );
        }
        let saved = folder.saved().and_then(|saved| adapter::inspect(saved).ok()?.labels);
        let labels = saved.map(Ok).or(self.data.labels.take());
        let labels = labels.filter(|_| sources.adapter.is_none()).transpose()?;
        let options = with(LoadOptions::new().seed(settings.seed), labels, LoadOptions::labels);
        let options = with(options, settings.pooling, LoadOptions::pooling);
        let weights = Weights::of(&sources.checkpoint, sources.quantization()?, backend)?
            .check(settings, backend)?;
        let (model, loaded) = sources.load::<T::Base>(options, backend)?;
        let is_new = loaded.is_none();
        if let Some(head) = model.head().filter(|_| is_new) {
            sources.explain_head(
                head,
                !settings.labels.is_empty() || is_resumed || job.is_version_1,
            )?;
        }
        // Before a new adapter, so that a resumed run has the same reference.
        let mut model = T::of(model, settings, self.reader.tokenizer)?;

        let extended = (!settings.add_tokens.is_empty()).then_some(self.reader.tokenizer);
        let config = with(settings.lora_config()?, extended, LoraConfig::added_tokens);
        let mut plan = loaded.map_or_else(|| lora::plan(&model, &config), Ok)?;
        let saving = SaveOptions::new().embeddings(settings.save_embeddings);
        adapter::forecast(&plan, &saving)?;
        let TrainingData { examples, held_out, .. } = &self.data;
        let lengths = [&**examples, held_out.as_deref().unwrap_or_default()]
            .map(|examples| examples.iter().map(|example| model.rows(example, settings)).collect());
        // The size of micro-batches decides the rounding, so a resumed run keeps to it if it can.
        let earlier = left_in(self.out, "micro-batch-tokens").filter(|_| is_resumed);
        let earlier: Option<usize> = earlier.and_then(|tokens| tokens.try_into().ok());
        let earlier = job.cluster.exchange("resuming", earlier)?[0];
        training.micro_batch_tokens = training.micro_batch_tokens.or(earlier);
        let cache_bytes = model.cache_bytes(examples, settings);
        let needs =
            Needs { settings, backend, is_resumed, weights, plan: &plan, lengths, cache_bytes };
        self.estimate = needs.fit(training)?;
        self.job.put("micro_batch_tokens", training.micro_batch_tokens);
        model.ready(examples, settings, !is_resumed)?;
        if !settings.add_labels.is_empty() {
            plan = lora::current(&model)?;
        }
        if is_new && !is_resumed {
            self.calibration =
                self.inject(&mut model, &config, own_data.as_ref().unwrap_or(examples))?;
        }
        if !settings.freeze_tokens && !job.is_version_1 && (!is_new || !is_resumed) {
            plan = self.train_tokens(&mut model)?.unwrap_or(plan);
            adapter::forecast(&plan, &saving)?;
        }
        let shown = if settings.show_plan { plan.to_string() } else { plan.count().to_string() };
        note!(job, "{shown}");
        if let Some(estimate) = self.estimate {
            note!(job, "{estimate}");
        }
        Ok(model)
    }

    /// Gives the model its new adapter. Returns CorDA's figures.
    fn inject(
        &self,
        model: &mut T,
        config: &LoraConfig,
        data: &[T::Example],
    ) -> Result<Option<(corda::Report, Duration)>> {
        let (settings, job, started) = (&self.settings, self.job.clone(), Instant::now());
        if !settings.init.needs_data() {
            if !matches!(settings.init, Init::Default | Init::Gaussian) {
                note!(job, "decomposing the weights");
            }
            return lora::inject(model, config).map(|_| None);
        }
        let memory = settings.calibration_memory.map(|size| (size * GIB) as usize);
        let mut calibration = Calibration::new().batch_size(settings.batch_size);
        calibration =
            calibration.on_progress(move |progress| job.send(Event::Calibrating(progress)));
        calibration = with(calibration, settings.calibration_tokens, Calibration::tokens);
        let report =
            corda::inject(model, config, data, with(calibration, memory, Calibration::memory))?;
        let shown = if settings.show_plan { format!("{report:#}") } else { report.to_string() };
        note!(self.job, "{shown}");
        Ok(Some((report, started.elapsed())))
    }

    /// Makes the tokens of the chat template trainable that the model has never learned, if there are any.
    fn train_tokens(&self, model: &mut T) -> Result<Option<Plan>> {
        let ids = match model.language_model().zip(T::sequences(&self.data.examples)) {
            Some((model, data)) => model.untrained_tokens(&*data)?,
            None => Vec::new(),
        };
        if ids.is_empty() {
            return Ok(None);
        }
        let names = Vec::from_iter(ids.iter().map(|&id| spelled(&[id], 0, self.reader.tokenizer)))
            .join(", ");
        note!(
            self.job,
            "the model has not learned the chat template's {names}, so their rows are trained too (`.freeze_tokens(true)` leaves them)"
        );
        lora::train_tokens(model, &ids).map(Some)
    }
}
