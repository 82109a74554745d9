//! The keys and values of a GGUF header, with typed access.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};

/// GGUF's types of fixed size, by their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    U8 = 0,
    I8 = 1,
    U16 = 2,
    I16 = 3,
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    U64 = 10,
    I64 = 11,
    F64 = 12,
}

impl Scalar {
    pub fn from_id(id: u32) -> Option<Scalar> {
        use Scalar::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, U64, I64, F64].into_iter().find(|scalar| *scalar as u32 == id)
    }

    pub fn bytes(self) -> usize {
        match self {
            Scalar::U8 | Scalar::I8 | Scalar::Bool => 1,
            Scalar::U16 | Scalar::I16 => 2,
            Scalar::U32 | Scalar::I32 | Scalar::F32 => 4,
            Scalar::U64 | Scalar::I64 | Scalar::F64 => 8,
        }
    }

    fn integer(self, bytes: &[u8]) -> Option<i128> {
        let mut wide = [0; 16];
        wide[..bytes.len()].copy_from_slice(bytes);
        let spare_bits = 128 - 8 * bytes.len();
        match self {
            Scalar::F32 | Scalar::F64 => None,
            Scalar::I8 | Scalar::I16 | Scalar::I32 | Scalar::I64 => {
                Some(i128::from_le_bytes(wide) << spare_bits >> spare_bits)
            }
            _ => Some(i128::from_le_bytes(wide)),
        }
    }
}

/// Numbers stay as the little-endian bytes that the file holds, so that a copy keeps their types.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Number(Scalar, Vec<u8>),
    Numbers(Scalar, Vec<u8>),
    Text(String),
    Texts(Vec<String>),
}

/// A Rust type that GGUF's numbers can be read as. Any integer width serves, if the value fits.
pub trait Number: Sized {
    const EXPECTED: &str;
    fn read(scalar: Scalar, bytes: &[u8]) -> Option<Self>;
}

/// A Rust type that a [`Value`] can be read as.
pub trait FromValue<'a>: Sized {
    fn expected() -> String;
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! integers {
    ($($type:ty: $expected:literal,)*) => {$(
        impl Number for $type {
            const EXPECTED: &str = $expected;
            fn read(scalar: Scalar, bytes: &[u8]) -> Option<$type> {
                scalar.integer(bytes)?.try_into().ok()
            }
        }
    )*};
}

integers! {
    i32: "a 32-bit integer",
    u32: "an unsigned 32-bit integer",
    u64: "an unsigned integer",
    usize: "an unsigned integer",
}

impl Number for bool {
    const EXPECTED: &str = "a boolean";
    fn read(scalar: Scalar, bytes: &[u8]) -> Option<bool> {
        Some(scalar.integer(bytes)? != 0)
    }
}

impl Number for f32 {
    const EXPECTED: &str = "a number";
    fn read(scalar: Scalar, bytes: &[u8]) -> Option<f32> {
        match scalar {
            Scalar::F32 => Some(f32::from_le_bytes(bytes.try_into().ok()?)),
            Scalar::F64 => Some(f64::from_le_bytes(bytes.try_into().ok()?) as f32),
            _ => Some(scalar.integer(bytes)? as f32),
        }
    }
}

impl<T: Number> FromValue<'_> for T {
    fn expected() -> String {
        T::EXPECTED.into()
    }

    fn from_value(value: &Value) -> Option<T> {
        let Value::Number(scalar, bytes) = value else { return None };
        T::read(*scalar, bytes)
    }
}

impl<T: Number> FromValue<'_> for Vec<T> {
    fn expected() -> String {
        format!("an array, each element {}", T::EXPECTED)
    }

    fn from_value(value: &Value) -> Option<Vec<T>> {
        let Value::Numbers(scalar, bytes) = value else { return None };
        bytes.chunks_exact(scalar.bytes()).map(|element| T::read(*scalar, element)).collect()
    }
}

impl<'a> FromValue<'a> for &'a str {
    fn expected() -> String {
        "a string".into()
    }

    fn from_value(value: &'a Value) -> Option<&'a str> {
        if let Value::Text(text) = value { Some(text) } else { None }
    }
}

impl<'a> FromValue<'a> for &'a [String] {
    fn expected() -> String {
        "an array of strings".into()
    }

    fn from_value(value: &'a Value) -> Option<&'a [String]> {
        if let Value::Texts(texts) = value { Some(texts) } else { None }
    }
}

macro_rules! numbers_into_values {
    ($($type:ty: $scalar:ident, $bytes:expr;)*) => {$(
        impl From<$type> for Value {
            fn from(number: $type) -> Value {
                Value::Number(Scalar::$scalar, $bytes(number).into())
            }
        }

        impl From<Vec<$type>> for Value {
            fn from(numbers: Vec<$type>) -> Value {
                Value::Numbers(Scalar::$scalar, numbers.into_iter().flat_map($bytes).collect())
            }
        }
    )*};
}

numbers_into_values! {
    u16: U16, u16::to_le_bytes;
    u32: U32, u32::to_le_bytes;
    i32: I32, i32::to_le_bytes;
    u64: U64, u64::to_le_bytes;
    f32: F32, f32::to_le_bytes;
    bool: Bool, |flag| [u8::from(flag)];
}

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::Text(text.into())
    }
}

impl From<Vec<String>> for Value {
    fn from(texts: Vec<String>) -> Value {
        Value::Texts(texts)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    /// `None` if the key is absent, an error if its value is of another type.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let read = |value| T::from_value(value).ok_or_else(|| anyhow!("the key {key} is not {}", T::expected()));
        self.0.get(key).map(read).transpose()
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| anyhow!("the key {key} is missing"))
    }

    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&str, &mut Value) -> bool) {
        self.0.retain(|key, value| keep(key, value));
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_integer_width_serves_if_the_value_fits() {
        let mut metadata = Metadata::default();
        metadata.set("narrow", 7u16);
        metadata.set("negative", -1i32);
        metadata.set("wide", vec![23_703_573_157_769u64]);
        assert_eq!(metadata.require::<usize>("narrow").unwrap(), 7);
        assert_eq!(metadata.require::<i32>("negative").unwrap(), -1);
        assert_eq!(metadata.require::<Vec<u64>>("wide").unwrap(), [23_703_573_157_769]);
        assert!(metadata.require::<Vec<u32>>("wide").is_err());
        let error = metadata.require::<usize>("negative").unwrap_err();
        assert_eq!(error.to_string(), "the key negative is not an unsigned integer");
        assert_eq!(metadata.get::<&str>("absent").unwrap(), None);
    }
}
