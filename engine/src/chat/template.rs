//! Renders a chat template as `transformers` does.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

const NAME: &str = "chat template";

pub struct Template {
    environment: Environment<'static>,
}

impl Template {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment.add_template_owned(NAME, source.replace("\r\n", "\n"))?;
        Ok(Self { environment })
    }

    /// `now` is what the template's `strftime_now` formats.
    pub fn render(&self, variables: &serde_json::Value, now: jiff::ZonedDateTime) -> Result<String, Error> {
        let strftime_now =
            Value::from_function(move |format: String| jiff::fmt::strtime::format(format, &now).map_err(invalid));
        let context = minijinja::context! { strftime_now, ..Value::from(Serde(variables)) };
        self.environment.get_template(NAME)?.render(context)
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`. Jinja's own filter would escape `<`, `>`, `&` and `'` for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    match options.get::<Option<u8>>("indent")? {
        Some(indent) => write_json(value, PrettyFormatter::with_indent(&vec![b' '; indent.into()])),
        None => write_json(value, Spaced),
    }
    .map_err(invalid)
}

/// JSON on one line, spaced as models saw it in training.
pub fn spaced_json(value: &serde_json::Value) -> String {
    write_json(value, Spaced).expect("JSON values have string keys")
}

fn write_json(value: &impl Serialize, formatter: impl Formatter) -> serde_json::Result<String> {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
