//! Structs that Rust and CUDA both read. The CUDA declaration is made from the Rust one.

/// A type that a [`DeviceStruct`] can hold.
pub trait DeviceField {
    /// The CUDA declarator for a field of this type, such as `u64 name[4]`.
    fn declare(name: &str) -> String;
}

/// A `repr(C)` struct of integers with no padding, made by [`device_struct!`](crate::device_struct).
pub trait DeviceStruct: bytemuck::Pod {
    /// The struct's definition in CUDA.
    fn definition() -> String;
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl DeviceField for $integer {
            fn declare(name: &str) -> String {
                format!("{} {name}", stringify!($integer))
            }
        }
    )*};
}
integer_fields!(u8, u16, u32, u64);

impl<T: DeviceField, const N: usize> DeviceField for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

/// Defines [`DeviceStruct`]s, in a crate that depends on `bytemuck`.
#[macro_export]
macro_rules! device_struct {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $vis struct $name { $($(#[$field_meta])* pub $field: $type,)* }

        impl $crate::DeviceStruct for $name {
            fn definition() -> String {
                let fields = [$(<$type as $crate::DeviceField>::declare(stringify!($field))),*];
                let (name, align) = (stringify!($name), align_of::<$name>());
                format!("struct alignas({align}) {name} {{ {}; }};\n", fields.join("; "))
            }
        }

        impl $crate::DeviceField for $name {
            fn declare(name: &str) -> String {
                format!("{} {name}", stringify!($name))
            }
        }
    )*};
}
