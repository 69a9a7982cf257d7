//! How the ABI's figures become Rust. Each macro also lists its figures as C expressions, which the
//! `verify-headers` feature compares with installed headers.

/// `x86_64 | aarch64`, or one figure for both.
macro_rules! per_arch {
    ($both:literal) => {
        $both
    };
    ($x86_64:literal | $aarch64:literal) => {
        if cfg!(target_arch = "x86_64") { $x86_64 } else { $aarch64 }
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(all(test, feature = "verify-headers"))]
        pub(crate) fn facts(facts: &mut crate::verify::Facts) {
            $(facts.constant(stringify!($name), $name as i64);)*
        }
    };
}

macro_rules! enums {
    ($($type:ident($integer:ty) { $($name:ident = $value:literal,)* })*) => {
        $(
            #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
            #[repr(transparent)]
            pub struct $type(pub $integer);

            $(pub const $name: $type = $type($value);)*

            impl $type {
                /// The C name of the value, if it has one.
                pub const fn name(self) -> Option<&'static str> {
                    match self.0 {
                        $($value => Some(stringify!($name)),)*
                        _ => None,
                    }
                }
            }

            impl std::fmt::Debug for $type {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    match self.name() {
                        Some(name) => f.write_str(name),
                        None => write!(f, "{}({})", stringify!($type), self.0),
                    }
                }
            }
        )*

        #[cfg(all(test, feature = "verify-headers"))]
        pub(crate) fn facts(facts: &mut crate::verify::Facts) {
            $(
                facts.record::<$type>(stringify!($type));
                $(facts.constant(stringify!($name), $name.0.into());)*
            )*
        }
    };
}

macro_rules! bit_accessors {
    ($get:ident, $with:ident, $word:ident, $integer:ty, $start:literal, $end:literal) => {
        #[inline]
        pub const fn $get(self) -> $integer {
            (self.$word >> $start) & (<$integer>::MAX >> (<$integer>::BITS - ($end - $start)))
        }

        /// A copy with this bit-field set to as much of `value` as fits.
        #[inline]
        #[must_use]
        pub const fn $with(mut self, value: $integer) -> Self {
            let mask = (<$integer>::MAX >> (<$integer>::BITS - ($end - $start))) << $start;
            self.$word = (self.$word & !mask) | ((value << $start) & mask);
            self
        }
    };
}

macro_rules! flag_words {
    ($($type:ident($integer:ty) $(as $c_name:literal)? {
        $($get:ident, $with:ident: $start:literal..$end:literal,)*
    })*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            #[repr(C)]
            pub struct $type {
                pub value: $integer,
            }

            impl $type {
                /// No bit set.
                pub const NONE: Self = Self { value: 0 };

                $(bit_accessors!($get, $with, value, $integer, $start, $end);)*
            }
        )*

        #[cfg(all(test, feature = "verify-headers"))]
        pub(crate) fn facts(facts: &mut crate::verify::Facts) {
            $(
                let c_name = [$($c_name,)? stringify!($type)][0];
                facts.record::<$type>(c_name);
                $(facts.bits(
                    c_name,
                    concat!("bs.", stringify!($get)),
                    0,
                    $type::NONE.$with(!0).value,
                );)*
            )*
        }
    };
}

/// Accessors for the bit-fields of a packed record, whose words are `bits_<offset>`.
macro_rules! bit_fields {
    ($type:ident {
        $($get:ident, $with:ident: $word:ident($integer:ty) $start:literal..$end:literal,)*
    }) => {
        impl $type {
            $(bit_accessors!($get, $with, $word, $integer, $start, $end);)*
        }

        #[cfg(all(test, feature = "verify-headers"))]
        pub(crate) fn bit_facts(facts: &mut crate::verify::Facts) {
            $(facts.bits(
                stringify!($type),
                stringify!($get),
                std::mem::offset_of!($type, $word),
                $type::default().$with(!0).$word,
            );)*
        }
    };
}

/// Declares records as `offset => field: type`, and asserts every figure.
///
/// `as ""` marks a member that has no name in C. `in OUTER at OFFSET as "PATH."` marks a type that
/// has none, and says where C has it.
macro_rules! records {
    ($($kind:ident $type:ident: size $($size:literal)|+, align $align:literal
        $(, packed $packed:tt)? $(, named $c_name:literal)?
        $(, in $outer:ident at $base:literal $(as $path:literal)?)? {
        $($($offset:literal)|+ => $field:ident $(as $c_field:literal)?: $field_type:ty,)*
    })*) => {
        $(
            records!(@declare $kind $type [$($packed)?] $($field: $field_type,)*);

            impl Default for $type {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are integers, `bool`s, pointers and records of those.
                    unsafe { std::mem::zeroed() }
                }
            }

            static_assertions::const_assert_eq!(size_of::<$type>(), per_arch!($($size)|+));
            static_assertions::const_assert_eq!(align_of::<$type>(), $align);
            $(static_assertions::const_assert_eq!(
                std::mem::offset_of!($type, $field),
                per_arch!($($offset)|+),
            );)*
        )*

        #[cfg(all(test, feature = "verify-headers"))]
        pub(crate) fn facts(facts: &mut crate::verify::Facts) {
            $(
                let c_name = [$($c_name,)? stringify!($type)][0];
                let (outer, base, path) =
                    [$((stringify!($outer), $base, [$($path,)? ""][0]),)? (c_name, 0, "")][0];
                if outer == c_name {
                    facts.record::<$type>(c_name);
                }
                $(facts.field::<$field_type>(
                    outer,
                    path,
                    [$($c_field,)? stringify!($field)][0],
                    base + std::mem::offset_of!($type, $field),
                );)*
            )*
        }
    };
    (@declare struct $type:ident [$($packed:tt)?] $($field:ident: $field_type:ty,)*) => {
        #[derive(Clone, Copy, Debug)]
        #[repr(C $(, packed($packed))?)]
        pub struct $type {
            $(pub $field: $field_type,)*
        }
    };
    (@declare union $type:ident [] $($field:ident: $field_type:ty,)*) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub union $type {
            $(pub $field: $field_type,)*
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type)).finish_non_exhaustive()
            }
        }
    };
}
