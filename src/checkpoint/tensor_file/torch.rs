//! Finds the tensors in a file of `torch.save`: a zip archive, or before PyTorch 1.6 a run of pickles.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::Location;
use super::pickle::{Damage, Id, Object, Pickle};

const ZIP_START: &[u8] = b"PK\x03\x04";
/// PyTorch's magic number, pickled.
const LEGACY_START: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";
const MAX_DIMENSIONS: usize = 8;

const STORAGES: [(&str, Dtype); 10] = [
    ("torch.FloatStorage", Dtype::F32),
    ("torch.HalfStorage", Dtype::F16),
    ("torch.BFloat16Storage", Dtype::BF16),
    ("torch.DoubleStorage", Dtype::F64),
    ("torch.LongStorage", Dtype::I64),
    ("torch.IntStorage", Dtype::I32),
    ("torch.ShortStorage", Dtype::I16),
    ("torch.CharStorage", Dtype::I8),
    ("torch.ByteStorage", Dtype::U8),
    ("torch.BoolStorage", Dtype::BOOL),
];
const TENSOR: &str = "torch._utils._rebuild_tensor_v2";
const PARAMETER: &str = "torch._utils._rebuild_parameter";

/// Whether a file that starts so is of either kind.
pub(super) fn is_start(start: &[u8]) -> bool {
    start.starts_with(ZIP_START) || start.starts_with(LEGACY_START)
}

/// A tensor as the pickle describes it: a view of a storage, measured in elements.
struct View<'a> {
    storage: &'a str,
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// The bytes of each storage within the file.
type Storages = HashMap<String, Range<u64>>;

/// An error is what follows the file's name.
pub(super) fn index(
    file: &File,
    start: &[u8],
    size: u64,
) -> Result<BTreeMap<String, Location>, String> {
    let damaged = |damage| format!("is damaged or truncated: {damage}");
    let mut input = BufReader::new(file);
    input.rewind().map_err(|cause| damaged(cause.to_string()))?;
    let (pickle, storages) = if start.starts_with(ZIP_START) {
        read_archive(&mut input).map(|(pickle, storages)| (pickle, Some(storages)))
    } else {
        // The magic number, a version and the machine's description come first.
        let before = (0..3).try_for_each(|_| Pickle::read(&mut input).map(drop));
        before.and_then(|()| Ok((Pickle::read(&mut input)?, None)))
    }
    .map_err(damaged)?;

    let views = views(&pickle)?;
    let storages =
        storages.map_or_else(|| read_storages(&mut input, &views), Ok).map_err(damaged)?;
    let locate = |(name, view): (&str, View<'_>)| {
        let storage = storages.get(view.storage).filter(|storage| storage.end <= size);
        let location = storage.and_then(|storage| locate(view, storage));
        location
            .map(|location| (name.into(), location))
            .ok_or_else(|| damaged(format!("it lacks data for tensor `{name}`")))
    };
    views.into_iter().map(locate).collect()
}

fn read_archive(input: &mut (impl Read + Seek)) -> Result<(Pickle, Storages), Damage> {
    let mut archive = ZipArchive::new(input).map_err(|cause| cause.to_string())?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let mut entry = archive.by_index_raw(index).map_err(|cause| cause.to_string())?;
        let name = entry.name().map_err(|cause| cause.to_string())?.into_owned();
        if entry.compression() != CompressionMethod::Stored {
            return Err("it is a compressed archive, which PyTorch does not write".into());
        }
        // All entries lie in one folder of any name.
        let name = name.split_once('/').map_or("", |(_, name)| name);
        if name == "data.pkl" && pickle.is_none() {
            pickle = Some(Pickle::read(&mut BufReader::new(entry))?);
        } else if name == "byteorder" {
            let mut order = [0; 3];
            if entry.read_exact(&mut order).is_ok() && order == *b"big" {
                return Err("it was written on a big-endian machine".into());
            }
        } else if let Some((key, start)) = name.strip_prefix("data/").zip(entry.data_start()) {
            storages.insert(key.into(), start..start.saturating_add(entry.compressed_size()));
        }
    }
    Ok((pickle.ok_or("the archive has no data.pkl")?, storages))
}

/// What follows the tensors' pickle in the old format: a list of keys, and then for each the number
/// of its elements and their bytes.
fn read_storages(
    input: &mut BufReader<&File>,
    views: &[(&str, View<'_>)],
) -> Result<Storages, Damage> {
    let keys = Pickle::read(input)?;
    let dtypes: HashMap<_, _> = views.iter().map(|(_, view)| (view.storage, view.dtype)).collect();
    let mut storage = |&key: &Id| {
        let (key, mut count) = (keys.text(key)?, [0; 8]);
        input.read_exact(&mut count).ok()?;
        let bytes = u64::from_le_bytes(count).checked_mul(dtypes.get(key)?.bitsize() as u64 / 8)?;
        let start = input.stream_position().ok()?;
        Some((key.into(), start..input.seek(SeekFrom::Start(start.checked_add(bytes)?)).ok()?))
    };
    let storages = keys.items(keys.root).and_then(|keys| keys.iter().map(&mut storage).collect());
    storages.ok_or_else(|| "its tensors' data is incomplete".into())
}

fn views(pickle: &Pickle) -> Result<Vec<(&str, View<'_>)>, String> {
    let is_known = |name: &&str| {
        [TENSOR, PARAMETER, "collections.OrderedDict"].contains(name)
            || STORAGES.iter().any(|(storage, _)| storage == name)
    };
    if let Some(name) = pickle.globals().find(|name| !is_known(name)) {
        return Err(format!(
            "would run `{}` in Python; only plain tensors are read, and nothing is run",
            name.escape_debug()
        ));
    }
    let Object::Dict(entries) = &pickle[pickle.root] else {
        return Err("is not a dictionary of tensors".into());
    };
    let entry = |&[key, value]: &[Id; 2]| {
        let name = pickle
            .text(key)
            .filter(|name| name.len() <= 1000)
            .ok_or("is not a dictionary of named tensors")?;
        let view = view(pickle, value)
            .ok_or_else(|| format!("holds `{name}`, which is not a plain tensor"))?;
        Ok((name, view))
    };
    entries.as_chunks().0.iter().map(entry).collect()
}

fn view(pickle: &Pickle, mut id: Id) -> Option<View<'_>> {
    if let (PARAMETER, &[data, ..]) = pickle.call(id)? {
        id = data;
    }
    // A seventh argument would negate the values.
    let (TENSOR, &[storage, offset, shape, strides, _, _]) = pickle.call(id)? else { return None };
    let Object::Persistent(storage) = pickle[storage] else { return None };
    let &[_, class, key, _, _, ref part @ ..] = pickle.items(storage)? else { return None };
    // Very old files may name a part of a storage.
    part.iter().all(|&part| matches!(pickle[part], Object::None)).then_some(())?;
    let class = pickle.global(class)?;
    let sizes = |id| {
        let items = pickle.items(id).filter(|items| items.len() <= MAX_DIMENSIONS)?;
        items.iter().map(|&item| pickle.size(item)).collect::<Option<Vec<_>>>()
    };
    let (shape, strides) = (sizes(shape)?, sizes(strides)?);
    (shape.len() == strides.len()).then_some(View {
        storage: pickle.text(key).filter(|key| key.len() <= 100)?,
        dtype: STORAGES.iter().find(|(name, _)| *name == class)?.1,
        offset: pickle.size(offset)?,
        shape,
        strides,
    })
}

/// `None` if the view leaves its storage, or repeats it to more elements than it has.
fn locate(
    View { dtype, offset, shape, strides, .. }: View<'_>,
    storage: &Range<u64>,
) -> Option<Location> {
    let width = dtype.bitsize() / 8;
    let available = usize::try_from(storage.end - storage.start).ok()? / width;
    let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size))?;
    let reach = |span: usize, (size, stride): (&usize, &usize)| {
        span.checked_add((size - 1).checked_mul(*stride)?)
    };
    let span = if count == 0 { 0 } else { shape.iter().zip(&strides).try_fold(1, reach)? };
    (count <= available && offset.checked_add(span)? <= available).then_some(())?;

    let mut step = 1;
    let is_row_major = count == 0
        || shape.iter().zip(&strides).rev().all(|(&size, &stride)| {
            let expected = step;
            step *= size;
            size == 1 || stride == expected
        });
    let start = storage.start + (offset * width) as u64;
    Some(Location {
        dtype,
        shape,
        start,
        len: span * width,
        strides: (!is_row_major).then_some(strides),
    })
}
