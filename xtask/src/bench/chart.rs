//! Draws times as a bar chart.

use std::fmt::Write as _;

const ROW: usize = 28;
const LABELS: f64 = 230.0;
const LONGEST_BAR: f64 = 400.0;

/// An SVG image with one bar for each name and its milliseconds. agentbox's stand out.
pub fn bars(title: &str, rows: &[(&str, f64)]) -> String {
    let most = rows.iter().map(|(_, time)| *time).fold(0.0, f64::max);
    let height = ROW * (rows.len() + 2);
    let mut image = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='700' height='{height}' font-family='sans-serif' \
         font-size='14'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='26' font-weight='bold'>{title}</text>\n"
    );
    for (at, (name, time)) in rows.iter().enumerate() {
        let (top, length) = (ROW * at + 44, LONGEST_BAR * time / most);
        let colour = if name.starts_with("agentbox") { "#1f6feb" } else { "#8c959f" };
        let (line, name_end, figure) = (top + 15, LABELS - 10.0, LABELS + length + 8.0);
        let _ = writeln!(
            image,
            "<text x='{name_end}' y='{line}' text-anchor='end'>{name}</text>\
             <rect x='{LABELS}' y='{top}' width='{length:.0}' height='20' fill='{colour}'/>\
             <text x='{figure:.0}' y='{line}'>{time:.2}</text>"
        );
    }
    image + "</svg>\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn bars_are_to_scale() {
        let image = super::bars("Times", &[("agentbox", 1.0), ("peer", 4.0)]);
        assert!(image.contains("width='100' height='20' fill='#1f6feb'"), "{image}");
        assert!(image.contains("width='400' height='20' fill='#8c959f'"), "{image}");
    }
}
