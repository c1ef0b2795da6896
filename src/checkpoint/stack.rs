//! The weights of a block's experts, in each form that checkpoints store them in. Whatever the form,
//! they are known as one tensor `[experts, out, in]` for each of an expert's two layers.

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;

use super::fp8::Places;
use super::{TensorFile, mxfp4};
use crate::engine::kernels::{Precision, Values, transpose};
use crate::error::Result;

/// A layer, and the names of its parts where each expert has tensors of its own.
const LAYERS: [(&str, [&[&str]; 2]); 2] = [
    ("gate_up_proj", [&["gate_proj", "up_proj"], &["w1", "w3"]]),
    ("down_proj", [&["down_proj"], &["w2"]]),
];

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// These matrices for each expert, which lie one below another.
    Apart(&'static [&'static str]),
    Whole,
    /// `[experts, in, out]`
    Transposed,
    Mxfp4,
}

/// One layer of all experts of a block.
#[derive(Clone, Copy)]
pub(crate) struct Stack {
    pub(super) form: Form,
    pub shape: [usize; 3],
    pub(super) dtype: Dtype,
}

/// A dense tensor in which a file holds some of a [`Stack`].
pub(crate) struct Piece {
    pub name: String,
    pub shape: Vec<usize>,
    experts: Range<usize>,
    /// Of each expert's row-major matrix.
    pub values: Range<usize>,
    /// The columns of that matrix, if the piece has it transposed.
    turned: Option<usize>,
}

impl Stack {
    /// Those among the tensors of these `names`, by the keys of their layers.
    pub(super) fn find_all(
        names: &Places,
        files: &[TensorFile],
        is_transposed: bool,
    ) -> Result<BTreeMap<String, Self>> {
        // The blocks that predict further tokens are only ever copied.
        let keys = names.keys().filter(|key| !key.starts_with("mtp."));
        let mut all = BTreeMap::new();
        for (block, rest) in keys.filter_map(|key| key.split_once(".experts.")) {
            for (layer, parts) in LAYERS {
                let apart =
                    parts.into_iter().find(|parts| rest == format!("0.{}.weight", parts[0]));
                let form = match rest.strip_prefix(layer) {
                    Some("") if is_transposed => Some(Form::Transposed),
                    Some("") => Some(Form::Whole),
                    Some(mxfp4::BLOCKS) => Some(Form::Mxfp4),
                    _ => apart.map(Form::Apart),
                };
                let Some(form) = form else { continue };
                let (path, key) =
                    (format!("{block}.experts.{layer}"), format!("{block}.experts.{rest}"));
                all.insert(path.clone(), Self::measure(names, files, &path, &key, form)?);
            }
        }
        Ok(all)
    }

    /// `key` is that of its first tensor.
    fn measure(
        names: &Places,
        files: &[TensorFile],
        path: &str,
        key: &str,
        form: Form,
    ) -> Result<Self> {
        let (file, name) = (&files[names[key].0], &names[key].1);
        let mut dtype = file.dtype(name).expect("it was found");
        if dtype == Dtype::F8_E4M3 {
            dtype = Dtype::BF16;
        }
        let shape = match (form, file.shape(name).unwrap_or_default()) {
            (_, shape) if shape.contains(&0) => return Err(file.fault(name, "is empty")),
            (Form::Apart(_), _) if [Dtype::U8, Dtype::I8].contains(&dtype) => {
                let what = "is an expert that is stored quantized; start from the dense model, and quantize it while it loads";
                return Err(file.fault(name, what));
            }
            (Form::Apart(parts), &[rows, cols]) => {
                let count =
                    (0..).take_while(|&at| names.contains_key(&part_name(path, at, parts[0])));
                [count.count(), parts.len() * rows, cols]
            }
            (Form::Whole, &[count, rows, cols]) | (Form::Transposed, &[count, cols, rows]) => {
                [count, rows, cols]
            }
            (Form::Mxfp4, &[count, rows, blocks, bytes]) if 2 * bytes == mxfp4::BLOCK => {
                dtype = Dtype::BF16;
                [count, rows, blocks * mxfp4::BLOCK]
            }
            (_, shape) => {
                return Err(
                    file.fault(name, &format!("has shape {shape:?}, which no experts have"))
                );
            }
        };
        Ok(Self { form, shape, dtype })
    }

    pub(super) fn is_packed(&self) -> bool {
        matches!(self.form, Form::Mxfp4)
    }

    /// The names of its tensors in the checkpoint, if it is the layer at `path`.
    pub(super) fn sources(&self, path: &str) -> Vec<String> {
        match self.form {
            Form::Mxfp4 => [mxfp4::BLOCKS, mxfp4::SCALES].map(|end| format!("{path}{end}")).into(),
            _ => self.pieces(path).into_iter().map(|piece| piece.name).collect(),
        }
    }

    /// The tensors to write it as. They are in the checkpoint's form, but never packed.
    pub fn pieces(&self, path: &str) -> Vec<Piece> {
        let [count, rows, cols] = self.shape;
        let whole = |shape: [usize; 3], turned| {
            let (name, shape) = (path.into(), shape.into());
            vec![Piece { name, shape, experts: 0..count, values: 0..rows * cols, turned }]
        };
        let parts = match self.form {
            Form::Apart(parts) => parts,
            Form::Whole => return whole(self.shape, None),
            Form::Transposed | Form::Mxfp4 => return whole([count, cols, rows], Some(cols)),
        };
        let rows = rows / parts.len();
        let of_expert = |expert: usize| {
            parts.iter().enumerate().map(move |(at, part)| Piece {
                name: part_name(path, expert, part),
                shape: vec![rows, cols],
                experts: expert..expert + 1,
                values: at * rows * cols..(at + 1) * rows * cols,
                turned: None,
            })
        };
        (0..count).flat_map(of_expert).collect()
    }
}

/// That of one `part` of an expert in the layer at `path`.
pub(super) fn part_name(path: &str, expert: usize, part: &str) -> String {
    let (experts, _) = path.rsplit_once('.').expect("it lies within `experts`");
    format!("{experts}.{expert}.{part}.weight")
}

impl Piece {
    /// Its values, one expert at a time. `matrix` gives all of an expert's, row-major.
    pub fn fill(
        &self,
        precision: Precision,
        mut matrix: impl FnMut(usize) -> Result<Vec<f32>>,
    ) -> Result<Values> {
        let mut all = Values::zeros(self.experts.len() * self.values.len(), precision);
        for (at, expert) in self.experts.clone().enumerate() {
            let own = &matrix(expert)?[self.values.clone()];
            let turned = self.turned.map(|cols| transpose(own, cols));
            all.set(at * own.len(), turned.as_deref().unwrap_or(own));
        }
        Ok(all)
    }
}
