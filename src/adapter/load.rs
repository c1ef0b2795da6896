//! Loads an adapter, strictly: every tensor must land, and every place must get its tensor.

use std::path::Path;
use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::fingerprint::Fingerprint;
use super::fit::{Fit, Keys};
use super::record::Record;
use super::{CLASSIFY, PREFIX, folder, read_config};
use crate::checkpoint::TensorFile;
use crate::error::{Result, ensure};
use crate::json::Json;
use crate::kernels::{Matrix, Values};
use crate::lora::{self, Plan, Start};
use crate::nn::{Kind, ModuleTree, Origin, Part, Vocabulary, Weight, for_each_part};
use crate::quant;
use crate::wording::some_of;

/// Puts the adapter in `folder` on the model, ready to use or to train further, and returns its
/// plan. The model takes on the adapter's vocabulary and labels; [`tokenizer`](super::tokenizer)
/// gives the tokenizer to go with it.
///
/// # Errors
///
/// Tensors that are missing, left over or of another shape are listed together, and an option of
/// PEFT's that changes the maths and that this crate lacks is named. If the adapter was saved by
/// this crate on other weights, or began as LoftQ for another quantization, the
/// error is [`OtherBase`](crate::ErrorKind::OtherBase). The model
/// is then unchanged.
pub fn load(model: &mut impl ModuleTree, folder: impl AsRef<Path>) -> Result<Plan> {
    load_checked(model, folder.as_ref(), true)
}

/// Like [`load`], but also on weights other than those that the adapter was trained on, such as a
/// model's instruction-tuned version.
pub fn load_on_other_base(model: &mut impl ModuleTree, folder: impl AsRef<Path>) -> Result<Plan> {
    load_checked(model, folder.as_ref(), false)
}

fn load_checked(model: &mut impl ModuleTree, folder: &Path, same_base: bool) -> Result<Plan> {
    let json = read_config::open(folder)?;
    let config = read_config::lora_config(&json)?;
    let file = folder::open_weights(folder)?;
    let record = Record::read(&file)?;
    let tokenizer = folder::tokenizer_files(folder, &record)?;
    let fit = Fit::new(lora::bare(model)?, &config, &json, &file, &record, tokenizer.is_some())?;
    check_options(&fit.plan, &json)?;

    let base = json.get::<String>("base_model_name_or_path")?.filter(|name| !name.is_empty());
    let adapter = format!(
        "the adapter in {}{}",
        folder.display(),
        base.map_or(String::new(), |name| format!(", made for {name},"))
    );
    let faults = fit.faults();
    ensure!(faults.is_empty(), Adapter, "{adapter} does not fit this model{faults}");
    ensure!(
        !fit.plan.layers().is_empty(),
        Adapter,
        "{adapter} has no factors, and its targets match no layer"
    );
    if let Some(recorded) = record.fingerprint.as_ref().filter(|_| same_base) {
        ensure!(
            recorded.agrees_with(&Fingerprint::of(model)?),
            OtherBase,
            "{adapter} was trained on other weights than this model's, so its results would differ"
        );
    }
    if same_base && record.origin == Origin::Quantization {
        ensure!(
            record.quantization == quant::describe(&quant::matrices(model, |weight| &weight.base)?),
            OtherBase,
            "{adapter} began by making up for the errors of {} (LoftQ), which this model does not have",
            some_of(&record.quantization, " and ")
        );
    }

    let vocabulary = Arc::new(Vocabulary { tokenizer, labels: fit.labels()? });
    let plan = Plan { vocabulary, ..fit.plan };
    let mut reader = Reader { plan: &plan, keys: &fit.keys, file: &file, starts: Vec::new() };
    for_each_part(model, |_, _, part| {
        reader.read(if let Part::Matrix(weight) = part { Some(weight) } else { None })
    })?;
    let starts = reader.starts;
    lora::attach(model, &plan.unstored(), starts)?;
    lora::current(model)
}

fn check_options(plan: &Plan, json: &Json) -> Result<()> {
    if json.is_set("ensure_weight_tying")
        && plan.layers().iter().any(|layer| layer.kind == Kind::Embedding)
    {
        return Err(json
            .error("candle-tune does not support `ensure_weight_tying` on an adapted embedding"));
    }
    let own = plan.info.task.or(plan.info.classifier.as_ref().map(|_| CLASSIFY));
    match own.zip(json.get::<String>("task_type")?) {
        Some((own, task)) if own != task && (own == CLASSIFY || task.ends_with("_CLS")) => {
            Err(json.error(format!("`task_type` is {task}, but the model was loaded for {own}")))
        }
        _ => Ok(()),
    }
}

/// Reads the values for a plan that fits the file, one parameter after another.
struct Reader<'a> {
    plan: &'a Plan,
    keys: &'a [Keys],
    file: &'a TensorFile,
    starts: Vec<Start>,
}

impl Reader<'_> {
    fn tensor(&self, key: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.file.read(key)?.to_f32(), shape, &Device::Cpu)?)
    }

    fn read(&mut self, weight: Option<&Weight>) -> Result<()> {
        let index = self.starts.len();
        let (parameter, Keys { whole, rows }) = (&self.plan.parameters[index], &self.keys[index]);
        let frozen = weight.zip(whole.as_ref().filter(|_| !parameter.is_whole()));
        let frozen =
            frozen.map(|(weight, key)| self.matrix(weight, key, &parameter.shape)).transpose()?;

        let (indices, shape) =
            (parameter.indices().map_or(&[][..], |rows| rows), parameter.trained().1);
        let key = if parameter.is_whole() { whole } else { rows };
        let mut trained = key.as_ref().map(|key| self.tensor(key, &shape)).transpose()?;
        if let Some((training, own)) =
            parameter.training.as_ref().filter(|_| !self.plan.owns(index)).zip(key.as_ref())
        {
            let values = |tensor: &Option<Tensor>| {
                tensor.as_ref().map(|tensor| tensor.flatten_all()?.to_vec1::<f32>()).transpose()
            };
            if values(&trained.take())? != values(&self.starts[training.owner].trained)? {
                return Err(self.file.fault(own, "differs from the tensor that it is tied to"));
            }
        } else if let Some(matrix) =
            frozen.as_ref().filter(|_| self.plan.owns(index) && trained.is_none())
        {
            let mut values = vec![0.0; indices.len() * matrix.cols()];
            values
                .chunks_mut(matrix.cols())
                .zip(indices)
                .for_each(|(out, &row)| matrix.copy_row(row as usize, out));
            trained = Some(Tensor::from_vec(values, shape, &Device::Cpu)?);
        }

        let replacement = frozen
            .zip(weight)
            .filter(|(copy, weight)| !adds_nothing(copy, &weight.base, indices))
            .map(|(copy, _)| {
                let earlier = self.starts[parameter.tie..]
                    .iter()
                    .take(1)
                    .flat_map(|start| &start.replacement);
                earlier
                    .into_iter()
                    .find(|earlier| ***earlier == copy)
                    .cloned()
                    .unwrap_or_else(|| Arc::new(copy))
            });
        let mut start =
            Start { replacement, trained, factors: None, initial: None, magnitude: None };
        if let Some(layer) = weight.and(self.plan.layer_of(parameter)) {
            let tensors = self.plan.tensors_of(layer).into_iter();
            let tensors =
                tensors.map(|(name, shape)| self.tensor(&format!("{PREFIX}{name}"), &shape));
            let tensors = tensors.collect::<Result<Vec<_>>>()?;
            let (a, b, rank) = (&tensors[0], &tensors[1], layer.rank / 2);
            let half = |first| -> Result<_> {
                Ok([
                    a.narrow(0, first, rank)?.force_contiguous()?,
                    b.narrow(1, first, rank)?.force_contiguous()?,
                ])
            };
            (start.factors, start.magnitude) =
                (Some([a.clone(), b.clone()]), tensors.get(2).cloned());
            if self.plan.keeps_initial(layer) {
                let [a0, negated] = half(rank)?;
                (start.factors, start.initial) = (Some(half(0)?), Some([a0, negated.neg()?]));
            }
        }
        self.starts.push(start);
        Ok(())
    }

    fn matrix(&self, weight: &Weight, key: &str, shape: &[usize]) -> Result<Matrix> {
        let (values, cols) = (self.file.read(key)?, weight.base.cols());
        let values = if weight.kind == Kind::Conv1D { values.transposed(shape[1]) } else { values };
        Ok(Matrix::new(values, shape.iter().product::<usize>() / cols, cols))
    }
}

/// Whether `copy` equals `base` in all rows but the `trained` ones, as it is or once it is quantized
/// alike. PEFT stores such copies beside an adapted embedding or head.
fn adds_nothing(copy: &Matrix, base: &Matrix, trained: &[u32]) -> bool {
    let mut is_trained = vec![false; copy.rows()];
    trained.iter().for_each(|&row| is_trained[row as usize] = true);
    let equals = |copy: &Matrix| {
        let [mut ours, mut theirs] = [(); 2].map(|()| vec![0.0; base.cols()]);
        (0..base.rows()).filter(|&row| !is_trained[row]).all(|row| {
            base.copy_row(row, &mut ours);
            copy.copy_row(row, &mut theirs);
            ours == theirs
        })
    };
    let quantized = || {
        let format = base.format()?;
        let mut values = copy.to_f32();
        values.truncate(base.rows() * base.cols());
        Matrix::new(Values::F32(values), base.rows(), base.cols()).quantized(format)
    };
    is_trained.get(base.rows()..).is_some_and(|added| added.iter().all(|&is_trained| is_trained))
        && (equals(copy) || quantized().is_some_and(|copy| equals(&copy)))
}
