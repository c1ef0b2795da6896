//! TensorBoard's event files: protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use prost::Message;

const SUFFIX: &str = ".candle-tune";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Debug)]
pub(super) struct SummaryWriter(File);

impl SummaryWriter {
    /// Takes the place of our earlier files in `folder`. Its name is new, so that a TensorBoard that
    /// is watching reads it from the start.
    pub fn create(folder: &Path, wall_time: f64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        for entry in fs::read_dir(folder)?.flatten() {
            if entry.file_name().to_string_lossy().ends_with(SUFFIX) {
                fs::remove_file(entry.path())?;
            }
        }
        let mut writer =
            Self(File::create(folder.join(format!("events.out.tfevents.{wall_time:.3}{SUFFIX}")))?);
        writer.write(&Event {
            wall_time,
            file_version: Some("brain.Event:2".into()),
            ..Event::default()
        })?;
        Ok(writer)
    }

    pub fn add(
        &mut self,
        wall_time: f64,
        step: i64,
        scalars: impl Iterator<Item = (String, f64)>,
    ) -> io::Result<()> {
        let value =
            scalars.map(|(tag, value)| Scalar { tag, simple_value: Some(value as f32) }).collect();
        self.write(&Event { wall_time, step, file_version: None, summary: Some(Summary { value }) })
    }

    fn write(&mut self, event: &Event) -> io::Result<()> {
        let masked = |bytes: &[u8]| {
            crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        };
        let bytes = event.encode_to_vec();
        let len = (bytes.len() as u64).to_le_bytes();
        self.0.write_all(&[&len[..], &masked(&len), &bytes, &masked(&bytes)].concat())
    }
}
