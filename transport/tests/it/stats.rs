//! Histograms and their table.

use std::time::Duration;

use rdma_transport::{Class, Config, Stage, Stats, Transport};

fn stats(histograms: bool) -> Stats {
    Transport::new(Config::new().histograms(histograms)).unwrap().stats().clone()
}

#[test]
fn nothing_is_recorded_until_asked() {
    let stats = stats(false);
    stats.record(Stage::Request, Class::All, Duration::from_secs(1));
    assert_eq!(stats.latencies().iter().count(), 0);
    stats.set_histograms(true);
    stats.record(Stage::Request, Class::All, Duration::MAX);
    assert_eq!(stats.take_latencies().iter().count(), 1);
    assert_eq!(stats.latencies().iter().count(), 0);
}

#[test]
fn summaries_are_within_a_percent() {
    let (stats, class) = (stats(true), Class::Label("get"));
    (1..=1000)
        .for_each(|micros| stats.record(Stage::Request, class, Duration::from_micros(micros)));
    let row = *stats.latencies().get(Stage::Request, class).unwrap();
    assert_eq!(row.count, 1000);
    for (time, micros) in [(row.mean, 500.5), (row.p50, 500.0), (row.p99, 990.0), (row.max, 1e3)] {
        assert!((time.as_secs_f64() * 1e6 / micros - 1.0).abs() < 0.01, "{row:?}");
    }
}

#[test]
fn sizes_are_classed_by_powers_of_four() {
    let names = [0, 64, 65, 4096, 4097, 1 << 20].map(|size| Class::of_size(size).to_string());
    assert_eq!(names, ["<= 64 B", "<= 64 B", "<= 256 B", "<= 4 KiB", "<= 16 KiB", "<= 1 MiB"]);
    assert_eq!(Class::of_size(usize::MAX), Class::UpTo(u64::MAX));
}

#[test]
fn the_table_has_a_row_for_each_histogram() {
    let stats = stats(true);
    stats.record(Stage::CreditWait, Class::of_size(1000), Duration::from_nanos(200));
    stats.record(Stage::Connect, Class::All, Duration::from_nanos(100));
    let table = "\
stage               class          count    mean µs     p50 µs     p99 µs     max µs
connect             all                1        0.1        0.1        0.1        0.1
credit wait         <= 1 KiB           1        0.2        0.2        0.2        0.2
";
    assert_eq!(stats.latencies().to_string(), table);
}

#[test]
fn the_number_of_histograms_is_bounded() {
    let stats = stats(true);
    (0..300).for_each(|size| stats.record(Stage::Request, Class::UpTo(size), Duration::ZERO));
    assert_eq!(stats.latencies().get(Stage::Request, Class::All).unwrap().count, 300 - 256);
}
