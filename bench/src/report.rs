//! Holds figures against their targets, and prints the table.

use crate::rows::Row;

/// What one row measured.
pub struct Figures {
    pub ours: f64,
    /// Absent where stock has nothing to compare.
    pub stock: Option<f64>,
    /// Printed below the row.
    pub details: String,
}

impl Figures {
    pub fn compared(ours: f64, stock: f64) -> Self {
        Self {
            ours,
            stock: Some(stock),
            details: String::new(),
        }
    }

    pub fn alone(ours: f64) -> Self {
        Self {
            ours,
            stock: None,
            details: String::new(),
        }
    }

    fn ratio(&self) -> Option<f64> {
        self.stock
            .filter(|&stock| stock > 0.0)
            .map(|stock| self.ours / stock)
    }
}

pub enum Target {
    /// The row only informs.
    None,
    /// Bounds ours divided by stock's.
    RatioAtMost {
        must: f64,
        goal: f64,
    },
    AtMost {
        must: f64,
        goal: f64,
    },
    AtLeast {
        must: f64,
        goal: f64,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Missed,
    MustMet,
    GoalMet,
}

impl Target {
    pub const ZERO: Self = Self::AtMost {
        must: 0.0,
        goal: 0.0,
    };

    pub fn judge(&self, figures: &Figures) -> Option<Verdict> {
        let (must_met, goal_met) = match *self {
            Self::None => return None,
            Self::RatioAtMost { must, goal } => figures
                .ratio()
                .map_or((false, false), |ratio| (ratio <= must, ratio <= goal)),
            Self::AtMost { must, goal } => (figures.ours <= must, figures.ours <= goal),
            Self::AtLeast { must, goal } => (figures.ours >= must, figures.ours >= goal),
        };
        Some(match (must_met, goal_met) {
            (false, _) => Verdict::Missed,
            (true, false) => Verdict::MustMet,
            (true, true) => Verdict::GoalMet,
        })
    }

    fn columns(&self) -> [String; 2] {
        match *self {
            Self::None => ["-".into(), "-".into()],
            Self::RatioAtMost { must, goal } => [must, goal].map(|bound| format!("<= {bound}x")),
            Self::AtMost { must, goal } => [must, goal].map(|bound| format!("<= {bound}")),
            Self::AtLeast { must, goal } => [must, goal].map(|bound| format!(">= {bound}")),
        }
    }
}

pub fn print_heading() {
    print_line([
        "row", "unit", "stock", "ours", "ratio", "must", "goal", "result",
    ]);
}

pub fn print_row(row: &Row, figures: &Figures) {
    let stock = figures.stock.map_or("-".into(), |stock| stock.to_string());
    let ours = figures.ours.to_string();
    let ratio = figures
        .ratio()
        .map_or("-".into(), |ratio| format!("{ratio:.3}"));
    let [must, goal] = row.target.columns();
    let result = match row.target.judge(figures) {
        None => "-",
        Some(Verdict::Missed) => "MISSED",
        Some(Verdict::MustMet) => "must met, goal missed",
        Some(Verdict::GoalMet) => "goal met",
    };
    print_line([
        row.name, row.unit, &stock, &ours, &ratio, &must, &goal, result,
    ]);
    print!("{}", figures.details);
}

fn print_line([name, unit, stock, ours, ratio, must, goal, result]: [&str; 8]) {
    println!(
        "{name:<15} {unit:<12} {stock:>8} {ours:>8} {ratio:>7} {must:>10} {goal:>10}  {result}"
    );
}
