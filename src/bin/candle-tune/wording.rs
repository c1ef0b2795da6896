//! The flags that `generate` and `chat` word a request with.

use candle_tune::prompt::Request;

use crate::flags::with;

#[derive(clap::Args)]
pub struct Wording {
    /// A field of the adapter's prompt template, or Alpaca's `input`; may be repeated
    #[arg(long, value_name = "NAME=TEXT", value_parser = field)]
    pub field: Vec<(String, String)>,
    /// A chat's system message, or "" for none [default: the one that all training rows had]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
}

fn field(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').ok_or("expected a name and a text, such as input=Paris")?;
    Ok((name.trim().into(), value.into()))
}

impl Wording {
    /// It has no text yet.
    pub fn request(&self) -> Request {
        let request = with(Request::new(), self.system.as_ref(), Request::system);
        self.field.iter().fold(request, |request, (name, text)| request.field(name, text))
    }
}
