//! Ranks as threads. `tests/interop/test_ranks.py` runs real ones.

use std::ops::Range;
use std::sync::Barrier;

use parking_lot::Mutex;

use super::*;
use crate::data::Example;
use crate::lora::{self, Init, LoraConfig, Targets};
use crate::nn::{ModuleTree, Pass, Visitor, VisitorMut};
use crate::ops::cases::error;
use crate::train::{Event, FitOptions, Loss, Model, RunFolder, Summary, TrainConfig, Trainer};
use crate::{CausalLm, Checkpoint, LoadOptions};

struct Table {
    slots: Mutex<Vec<Vec<u8>>>,
    barrier: Barrier,
    /// The length of each sum, as rank 0 saw it.
    sums: Mutex<Vec<usize>>,
}

struct Seat(Arc<Table>, usize);

impl ProcessGroup for Seat {
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        self.0.slots.lock()[self.1] = own.into();
        self.0.barrier.wait();
        let all = self.0.slots.lock().clone();
        self.0.barrier.wait();
        all
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.gather(bytes)[0]);
    }

    fn sum(&self, values: &mut [f32]) {
        self.0.sums.lock().extend((self.1 == 0).then_some(values.len()));
        let all = self.gather(bytemuck::cast_slice(values));
        values.fill(0.0);
        for part in all.iter().map(|bytes| bytemuck::pod_collect_to_vec::<_, f32>(bytes)) {
            values.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
        }
    }
}

/// Each rank's result, and the sums that crossed the wire.
fn on_ranks<T: Send>(size: usize, work: impl Fn(Cluster) -> T + Sync) -> (Vec<T>, Vec<usize>) {
    let slots = Mutex::new(vec![Vec::new(); size]);
    let (table, work) =
        (Arc::new(Table { slots, barrier: Barrier::new(size), sums: Mutex::default() }), &work);
    let results = std::thread::scope(|scope| {
        let cluster = |rank| Cluster::new(Seat(table.clone(), rank), [[rank, size]; 2]);
        let ranks = Vec::from_iter(
            (0..size).map(cluster).map(|cluster| scope.spawn(move || work(cluster))),
        );
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    (results, table.sums.lock().clone())
}

fn model(config: LoraConfig) -> CausalLm {
    let checkpoint =
        Checkpoint::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gpt2/model"));
    let mut model =
        CausalLm::load(&checkpoint.unwrap(), LoadOptions::new().model_dropout(0.1)).unwrap();
    lora::inject(&mut model, &config.targets(Targets::AllLinear).dropout(0.2)).unwrap();
    model
}

/// In batches of 6, the last has one example.
fn data() -> Vec<Example> {
    (0..13)
        .map(|i| Example::new((0..2 + i * 7 % 19).map(|at| (i * 31 + at * at) % 200).collect()))
        .collect()
}

fn config() -> TrainConfig {
    TrainConfig::new().batch_size(3).grad_accum(2).epochs(2).lr(0.01).epsilon(1e-4)
}

fn values(model: &CausalLm) -> Vec<Vec<f32>> {
    let all = lora::parameters(model).unwrap();
    all.iter().map(|(_, var)| var.flatten_all().unwrap().to_vec1().unwrap()).collect()
}

fn fit(cluster: &Cluster, mut model: CausalLm) -> (Vec<Vec<f32>>, Summary) {
    let summary = Trainer::new(config()).across(cluster).fit_with(
        &mut model,
        &data(),
        FitOptions::new().eval_data(&data()),
    );
    (values(&model), summary.unwrap())
}

#[test]
fn any_number_of_ranks_ends_where_one_does_with_one_reduction_a_step() {
    let (expected, alone) = fit(&Cluster::default(), model(LoraConfig::new(2)));
    for size in [2, 3, 8] {
        let (all, sums) = on_ranks(size, |cluster| {
            fit(&cluster, model(LoraConfig::new(2).seed(cluster.rank() as u64)))
        });
        assert_eq!(sums, vec![expected.concat().len(); 6]);
        assert!(
            all.iter()
                .all(|(values, summary)| *values == all[0].0 && summary.after == all[0].1.after)
        );
        assert!(error(&all[0].0, &expected) < 1e-5, "{size}");
        let [found, expected] = [&all[0].1, &alone].map(|summary| summary.after.unwrap());
        assert_eq!(
            (found.tokens, found.accuracy, found.examples),
            (expected.tokens, expected.accuracy, 13)
        );
        assert!(
            (found.loss - expected.loss).abs() < 1e-5 && (all[0].1.loss - alone.loss).abs() < 1e-5
        );
    }
}

#[test]
fn ranks_share_a_steps_survey() {
    /// Its loss grows with the mean length of the step's examples.
    struct Scaled(CausalLm);
    impl ModuleTree for Scaled {
        fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
            self.0.visit(path, visitor)
        }
        fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
            self.0.visit_mut(path, visitor)
        }
    }
    impl Model for Scaled {
        type Example = Example;
        fn loss(&self, batch: &[&Example], pass: &Pass) -> Result<Loss> {
            let (loss, sums) = (self.0.loss(batch, pass)?, pass.survey().unwrap());
            Ok(Loss::new((loss.sum() * (sums[0] / sums[1]))?, loss.count()))
        }
        fn survey(&self, step: &[&Example], own: Range<usize>, _: &Pass) -> Result<Vec<f64>> {
            Ok(vec![
                step[own.clone()].iter().map(|it| it.ids().len() as f64).sum(),
                own.len() as f64,
            ])
        }
    }
    let losses = |cluster: Cluster| {
        let (mut model, data) = (Scaled(model(LoraConfig::new(2))), data());
        let mut trainer = Trainer::new(config()).across(&cluster);
        let summary =
            trainer.fit_with(&mut model, &data, FitOptions::new().eval_data(&data)).unwrap();
        vec![summary.loss as f32, summary.after.unwrap().loss as f32]
    };
    assert!(error(&on_ranks(8, losses).0, &vec![losses(Cluster::default()); 8]) < 1e-5);
}

#[test]
fn a_fault_of_one_rank_reaches_all() {
    type Work = fn(&mut Trainer, &mut CausalLm, bool) -> Result<Summary>;
    let cases: [(Work, &str); 5] = [
        (
            |trainer, model, is_odd| trainer.fit(model, &data()[usize::from(is_odd)..]),
            "13 examples with the checksum",
        ),
        (
            |trainer, model, is_odd| trainer.fit(model, &data()[if is_odd { 13 } else { 0 }..]),
            "rank 1: the training data has no",
        ),
        (
            |trainer, model, is_odd| {
                if is_odd {
                    Err(error!(Io, "has left the job"))
                } else {
                    trainer.fit(model, &data())
                }
            },
            "has left the job",
        ),
        (
            |trainer, model, is_odd| match is_odd {
                true => trainer.evaluate(model, &data()).and_then(|_| trainer.fit(model, &data())),
                false => trainer.fit(model, &data()),
            },
            "rank 0 is starting while rank 1 is evaluating",
        ),
        (
            |trainer, model, is_odd| {
                trainer.fit_with(
                    model,
                    &data(),
                    FitOptions::new().on_event(|event, _| match event {
                        Event::Stepped(step) if is_odd && step.step == 2 => {
                            Err(error!(Io, "disk full"))
                        }
                        _ => Ok(()),
                    }),
                )
            },
            "rank 1: disk full",
        ),
    ];
    for (work, words) in cases {
        let run = |cluster: Cluster| {
            work(
                &mut Trainer::new(config()).across(&cluster),
                &mut model(LoraConfig::new(2)),
                cluster.rank() == 1,
            )
        };
        for fault in on_ranks(3, run).0.into_iter().map(Result::unwrap_err) {
            assert!(fault.to_string().contains(words), "`{words}` is not in: {fault}");
        }
    }
}

#[test]
fn stopping_one_rank_saves_a_run_that_other_ranks_resume() {
    let start = || model(LoraConfig::new(2).init(Init::Pissa));
    let (out, expected) = (tempfile::tempdir().unwrap(), fit(&Cluster::default(), start()).0);
    let run = |cluster: Cluster, stop_at| {
        let (stop, mut model) = (Arc::<AtomicBool>::default(), start());
        let mut folder = cluster.folder(|| RunFolder::resume(&out))?;
        let mut trainer = Trainer::new(config()).across(&cluster).stop_on(stop.clone());
        let resumed_at = folder.step();
        trainer.fit_with(
            &mut model,
            &data(),
            FitOptions::new().folder(&mut folder).on_event(|event, _| {
                stop.fetch_or(
                    cluster.rank() == 1
                        && matches!(event, Event::Stepped(step) if step.step == stop_at),
                    Relaxed,
                );
                Ok(())
            }),
        )?;
        Ok::<_, Error>((resumed_at, values(&model)))
    };
    for outcome in on_ranks(2, |cluster| run(cluster, 3)).0 {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Interrupted);
    }
    for step in [3, 6] {
        for (resumed_at, found) in on_ranks(3, |cluster| run(cluster, 0).unwrap()).0 {
            assert_eq!(resumed_at, Some(step));
            assert!(error(&found, &expected) < 1e-5);
        }
    }
}
