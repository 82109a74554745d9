//! Structs that Rust and the kernels share. Each is written once, here or beside its launcher, and its C++ definition
//! is generated from that.

use std::marker::PhantomData;

use super::driver::Address;

/// C++ struct definitions, each after those that it uses.
#[derive(Default)]
pub struct Definitions {
    pub names: Vec<&'static str>,
    pub text: String,
}

pub trait DeviceType: Copy {
    /// The C++ declaration of a field of this type.
    fn declare(field: &str) -> String;

    fn define(_definitions: &mut Definitions) {}
}

macro_rules! scalars {
    ($($rust:ty => $cpp:literal),*) => {$(
        impl DeviceType for $rust {
            fn declare(field: &str) -> String {
                format!("{} {field}", $cpp)
            }
        }
    )*};
}

scalars!(u8 => "u8", u16 => "u16", u32 => "u32", u64 => "u64", i32 => "int", f32 => "float", bool => "bool");

impl<T: DeviceType, const N: usize> DeviceType for [T; N] {
    fn declare(field: &str) -> String {
        T::declare(&format!("{field}[{N}]"))
    }

    fn define(definitions: &mut Definitions) {
        T::define(definitions);
    }
}

/// A pointer into device memory; null by default.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Ptr<T>(pub Address, PhantomData<T>);

impl<T> Ptr<T> {
    pub fn new(address: Address) -> Ptr<T> {
        Ptr(address, PhantomData)
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr::new(self.0)
    }

    pub fn skip(self, count: usize) -> Ptr<T> {
        Ptr::new(self.0 + (count * size_of::<T>()) as Address)
    }
}

impl<T> Default for Ptr<T> {
    fn default() -> Ptr<T> {
        Ptr::new(0)
    }
}

impl<T: DeviceType> DeviceType for Ptr<T> {
    fn declare(field: &str) -> String {
        T::declare(&format!("*{field}"))
    }

    fn define(definitions: &mut Definitions) {
        T::define(definitions);
    }
}

macro_rules! device_structs {
    ($($(#[$attribute:meta])* struct $name:ident { $($(#[$note:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name {
            $($(#[$note])* pub $field: $kind,)*
        }

        impl $crate::gpu::abi::DeviceType for $name {
            fn declare(field: &str) -> String {
                format!("{} {field}", stringify!($name))
            }

            fn define(definitions: &mut $crate::gpu::abi::Definitions) {
                if definitions.names.contains(&stringify!($name)) {
                    return;
                }
                definitions.names.push(stringify!($name));
                $(<$kind>::define(definitions);)*
                let fields = [$(<$kind>::declare(stringify!($field))),*].join("; ");
                let (name, size) = (stringify!($name), size_of::<$name>());
                definitions.text += &format!("struct {name} {{ {fields}; }};\nstatic_assert(sizeof({name}) == {size});\n");
            }
        }
    )*};
}

pub(super) use device_structs;

device_structs! {
    /// Activations, `[rows, width]`.
    #[derive(Default)]
    struct Rows {
        data: Ptr<u8>,
        width: i32,
        /// f16 instead of f32.
        half: bool,
    }

    /// An `Output`: `streams` runs of `width` values in a row.
    #[derive(Default)]
    struct Epilogue {
        rows: Rows,
        /// `[rows, streams]`, in place of `scale`.
        weights: Ptr<f32>,
        scale: f32,
        width: i32,
        streams: i32,
        adds: bool,
    }

    /// A `Norm`, or none if the weight is null.
    #[derive(Default)]
    struct Scaling {
        weight: Ptr<f32>,
        epsilon: f32,
    }

    #[derive(bytemuck::Pod, bytemuck::Zeroable)]
    struct RopeShift {
        time: i32,
        row: i32,
        column: i32,
    }

    /// One token of a step.
    #[derive(bytemuck::Pod, bytemuck::Zeroable)]
    struct StepRow {
        token: i32,
        sequence: i32,
        position: i32,
        /// Rows of the same sequence before it in this step.
        earlier: i32,
        /// What images add to `position` on each axis of the rope.
        shift: RopeShift,
        /// The same for the first token of its block of the indexer.
        block_shift: RopeShift,
    }
}

impl Rows {
    pub fn value_bytes(&self) -> usize {
        if self.half { 2 } else { 4 }
    }

    pub fn skip(self, rows: usize) -> Rows {
        Rows { data: self.data.skip(rows * self.width as usize * self.value_bytes()), ..self }
    }
}

impl Epilogue {
    pub fn store(rows: Rows) -> Epilogue {
        Epilogue { rows, scale: 1.0, width: rows.width, streams: 1, ..Epilogue::default() }
    }
}
