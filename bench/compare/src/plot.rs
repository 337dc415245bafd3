//! A table as a bar chart: each contender's speed, as a multiple of the peer in its target.

use std::fmt::Write;

use crate::row::{Row, Table, rate_text, ratio_text};

const WIDTH: f64 = 760.0;
const LEFT: f64 = 210.0;
const RIGHT: f64 = 130.0;
const TOP: f64 = 44.0;
const BAR: f64 = 15.0;
const GAP: f64 = 14.0;
const COLOURS: [&str; 4] = ["#1b7f4b", "#5b6770", "#8fa3b8", "#c9b28a"];

fn multiple(row: &Row, contender: usize) -> f64 {
    let rounds = row.rates[contender].iter().zip(&row.rates[row.peer()]);
    crate::row::median(rounds.map(|(own, base)| own / base))
}

pub fn svg(table: &Table) -> String {
    let count = table.contenders.len();
    let group = count as f64 * BAR + GAP;
    let height = TOP + table.rows.len() as f64 * group;
    let multiples = table.rows.iter().flat_map(|row| (0..count).map(|n| multiple(row, n)));
    let scale = (WIDTH - LEFT - RIGHT) / multiples.fold(1.0, f64::max);
    let mut chart = Chart(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         font-family=\"sans-serif\" font-size=\"12\">\n"
    ));
    chart.bar(0.0, 0.0, WIDTH, height, "#fff");
    for (n, name) in table.contenders.iter().enumerate() {
        chart.bar(LEFT + 110.0 * n as f64, 14.0, 12.0, 12.0, COLOURS[n]);
        chart.text(LEFT + 110.0 * n as f64 + 17.0, 24.0, "start", name);
    }
    for (row, top) in table.rows.iter().zip((0..).map(|n| TOP + f64::from(n) * group)) {
        chart.text(LEFT - 10.0, top + (group - GAP) / 2.0 + 4.0, "end", &row.name);
        for (n, colour) in COLOURS.iter().enumerate().take(count) {
            let (y, times) = (top + n as f64 * BAR, multiple(row, n));
            chart.bar(LEFT, y, times * scale, BAR - 2.0, colour);
            let label = format!("{}× ({}/s)", ratio_text(times), rate_text(row.rate(n)));
            chart.text(LEFT + times * scale + 6.0, y + BAR - 4.0, "start", &label);
        }
    }
    chart.0 + "</svg>\n"
}

struct Chart(String);

impl Chart {
    fn bar(&mut self, x: f64, y: f64, width: f64, height: f64, colour: &str) {
        let place =
            format!("x=\"{x:.0}\" y=\"{y:.0}\" width=\"{width:.0}\" height=\"{height:.0}\"");
        let _ = writeln!(self.0, "<rect {place} fill=\"{colour}\"/>");
    }

    fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        let _ = writeln!(
            self.0,
            "<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{text}</text>"
        );
    }
}
