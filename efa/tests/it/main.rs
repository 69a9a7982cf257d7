//! The same behaviour on every provider. Those of the real libfabric run with `--ignored`.

/// Runs each of a module's functions as a test on every provider.
macro_rules! on_every_provider {
    ($($test:ident),* $(,)?) => {
        on_every_provider!(@each tcp, Tcp, [ignore = "needs libfabric"], $($test)*);
        on_every_provider!(@each shm, Shm, [ignore = "needs libfabric"], $($test)*);
    };
    (@each $module:ident, $provider:ident, $condition:tt, $($test:ident)*) => {
        mod $module {$(
            #[test]
            #$condition
            fn $test() {
                let network = $crate::support::Network::new($crate::support::Provider::$provider);
                super::$test(&network);
            }
        )*}
    };
}

mod lifecycle;
mod messages;
mod peers;
mod rma;
mod support;
mod system;
