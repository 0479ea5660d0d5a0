//! Builder methods for option structs. Those may gain fields, so no other crate can write one out.

/// Declares a method for each field, under its name, that takes the given type.
macro_rules! setters {
    ($type:ident $(<$parameter:ident>)? { $($field:ident: $argument:ty),+ $(,)? }) => {
        impl $(<$parameter>)? $type $(<$parameter>)? {$(
            #[doc = concat!("The same, with this `", stringify!($field), "`.")]
            #[must_use]
            #[allow(clippy::useless_conversion, reason = "only some arguments convert")]
            pub fn $field(mut self, $field: $argument) -> Self {
                self.$field = $field.into();
                self
            }
        )+}
    };
}
pub(crate) use setters;
