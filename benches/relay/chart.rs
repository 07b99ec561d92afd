//! The first table as a bar chart.

use std::fmt::Write;

use crate::contender::Sample;

pub fn write(lines: &[(&str, Sample)]) {
    let height = 44 + 28 * lines.len();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='760' height='{height}' fill='#fff'/>\n"
    );
    let rates: Vec<f64> = lines.iter().map(|(_, sample)| sample.rate).collect();
    let memory: Vec<f64> = lines
        .iter()
        .map(|(_, sample)| sample.peak_megabytes)
        .collect();
    for (left, title, values) in [
        (130.0, "rows a second (more is better)", rates),
        (460.0, "peak MB (less is better)", memory),
    ] {
        let most = values.iter().copied().fold(0.0, f64::max);
        writeln!(
            svg,
            "<text x='{left}' y='22' font-weight='bold'>{title}</text>"
        )
        .unwrap();
        for (row, ((name, _), value)) in lines.iter().zip(values).enumerate() {
            let (top, width) = (36 + 28 * row, value / most * 240.0);
            let colour = if *name == "pitcher" {
                "#1f6feb"
            } else {
                "#9aa4af"
            };
            writeln!(
                svg,
                "<rect x='{left}' y='{top}' width='{width:.0}' height='20' fill='{colour}'/>"
            )
            .unwrap();
            writeln!(
                svg,
                "<text x='{:.0}' y='{}'>{value:.0}</text>",
                left + width + 6.0,
                top + 15
            )
            .unwrap();
        }
    }
    for (row, (name, _)) in lines.iter().enumerate() {
        writeln!(
            svg,
            "<text x='120' y='{}' text-anchor='end'>{name}</text>",
            51 + 28 * row
        )
        .unwrap();
    }
    let file = concat!(env!("CARGO_TARGET_TMPDIR"), "/benchmarks.svg");
    std::fs::write(file, svg + "</svg>\n").unwrap();
    println!("The chart is in {file}.");
}
