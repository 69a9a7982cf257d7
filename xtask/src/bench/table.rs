//! The results, as a Markdown table.

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
    RatioAtMost(f64),
    RatioAtLeast(f64),
}

pub struct Row {
    measure: String,
    ours: f64,
    /// Its name and its figure.
    baseline: Option<(String, f64)>,
    target: Target,
}

impl Row {
    pub fn new(measure: impl Into<String>, ours: f64, target: Target) -> Self {
        Self { measure: measure.into(), ours, baseline: None, target }
    }

    pub fn beside(self, name: impl Into<String>, figure: f64) -> Self {
        Self { baseline: Some((name.into(), figure)), ..self }
    }
}

/// Three significant digits, or all of a larger whole number.
fn rounded(figure: f64) -> String {
    let decimals = match figure.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{figure:.decimals$}")
}

pub fn print_head() {
    println!("| Measure | Ours | Baseline | Ratio | Target | Met |\n|---|--:|---|--:|---|---|");
}

pub fn print(rows: &[Row]) {
    for Row { measure, ours, baseline, target } in rows {
        let (baseline, ratio) = match baseline {
            Some((name, figure)) => (format!("{} ({name})", rounded(*figure)), Some(ours / figure)),
            None => (String::new(), None),
        };
        let (target, is_met) = match *target {
            Target::None => (String::new(), None),
            Target::AtMost(most) => (format!("≤ {most}"), Some(*ours <= most)),
            Target::RatioAtMost(most) => (format!("≤ {most}×"), ratio.map(|it| it <= most)),
            Target::RatioAtLeast(least) => (format!("≥ {least}×"), ratio.map(|it| it >= least)),
        };
        let verdict = is_met.map_or("", |is_met| if is_met { "yes" } else { "**no**" });
        let (ours, ratio) = (rounded(*ours), ratio.map(rounded).unwrap_or_default());
        println!("| {measure} | {ours} | {baseline} | {ratio} | {target} | {verdict} |");
    }
}
