//! Names the engine, so that the stand-ins find it beside them wherever their folder moves.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librdma_mock_engine.so");
}
