//! Structs that are declared once, in Rust, and printed as C++.

use std::ops::Add;

/// A type that has the same layout in a kernel.
pub trait Field: Copy {
    /// Its name there.
    fn cuda_name() -> String;
}

/// A place in device memory, or 0 for none.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Address(pub u64);

impl Address {
    /// A null pointer.
    pub const NONE: Self = Self(0);
}

impl Add<usize> for Address {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// The driver's opaque description of a tensor to the copy engine.
#[repr(C, align(64))]
#[derive(Debug, Clone, Copy, Default)]
pub struct TensorMap(pub [u64; 16]);

pub(crate) const TENSOR_MAP: &str = "struct alignas(64) TensorMap { u64 opaque[16]; };\n";

macro_rules! scalars {
    ($($type:ty => $name:literal),+) => {$(
        impl Field for $type {
            fn cuda_name() -> String {
                $name.into()
            }
        }
    )+};
}
scalars!(u32 => "u32", i32 => "i32", u64 => "u64", i64 => "i64", f32 => "float", bool => "bool");
scalars!(Address => "u8*", TensorMap => "TensorMap");

impl<T: Field, const N: usize> Field for [T; N] {
    fn cuda_name() -> String {
        format!("Array<{}, {N}>", T::cuda_name())
    }
}

/// Declares the structs, and `declarations()`, which prints them with a check of their size.
macro_rules! shared_structs {
    ($(
        $(#[$doc:meta])*
        struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)+ }
    )+) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Debug, Clone, Copy, Default)]
            #[allow(missing_docs, reason = "most fields are those of the op, under their names")]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)+ }

            impl $crate::Field for $name {
                fn cuda_name() -> String {
                    stringify!($name).into()
                }
            }
        )+

        pub(crate) fn declarations() -> String {
            [$({
                let name = stringify!($name);
                let fields = [$(format!(
                    "    {} {};\n",
                    <$type as $crate::Field>::cuda_name(),
                    stringify!($field)
                )),+];
                let size = size_of::<$name>();
                format!("struct {name} {{\n{}}};\nstatic_assert(sizeof({name}) == {size});\n", fields.concat())
            }),+].concat()
        }
    };
}
pub(crate) use shared_structs;
