//! Lines of 80 columns. All text passes through here, so that none can carry a control character.

use crate::model::units::printable;
use crate::report::Style;
use crate::report::content::timeline::{Strip, Thinning};
use crate::report::content::{Row, Table};
use anstyle::Style as Ink;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub const WIDTH: usize = 80;
pub const PLAIN: Ink = Ink::new();
pub const BOLD: Ink = Ink::new().bold();
pub const FAINT: Ink = Ink::new().dimmed();
const INDENT: &str = "  ";
const GAP: usize = 2;
const STRIP_WIDTHS: std::ops::RangeInclusive<usize> = 12..=30;
/// A column of words is not cut below this to make room.
const NARROWEST_COLUMN: usize = 10;

struct Glyphs {
    levels: [char; 8],
    unknown: char,
    full: char,
    empty: char,
}

const BLOCKS: Glyphs = Glyphs {
    levels: ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'], unknown: '?', full: '█', empty: '░'
};
const ASCII: Glyphs = Glyphs { levels: ['_', '.', ':', '-', '=', '+', '*', '#'], unknown: '?', full: '#', empty: '.' };

pub struct Page {
    style: Style,
    text: String,
}

impl Page {
    pub fn new(style: Style) -> Self {
        Self { style, text: String::new() }
    }

    pub fn finish(self) -> String {
        self.text
    }

    fn glyphs(&self) -> Glyphs {
        if self.style.ascii { ASCII } else { BLOCKS }
    }

    fn clean(&self, text: &str) -> String {
        let text = printable(text);
        if self.style.ascii { text.replace(|c: char| !c.is_ascii(), "?") } else { text }
    }

    pub fn line(&mut self, pieces: &[(Ink, &str)]) {
        for (ink, piece) in pieces {
            let (ink, piece) = (if self.style.colour { *ink } else { PLAIN }, self.clean(piece));
            self.text += &format!("{ink}{piece}{ink:#}");
        }
        self.text.truncate(self.text.trim_end_matches(' ').len());
        self.text.push('\n');
    }

    pub fn blank(&mut self) {
        self.text += if self.text.ends_with("\n\n") || self.text.is_empty() { "" } else { "\n" };
    }

    /// Wraps `text` after `lead`, and goes on below where `lead` ends.
    pub fn paragraph(&mut self, lead: &[(Ink, &str)], ink: Ink, text: &str) {
        let margin = " ".repeat(lead.iter().map(|(_, piece)| piece.width()).sum());
        // An option such as --cpus-per-task stays whole.
        let options = textwrap::Options::new(WIDTH.saturating_sub(margin.len()))
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        for (number, line) in textwrap::wrap(&self.clean(text), options).iter().enumerate() {
            let lead = if number == 0 { lead } else { &[(PLAIN, margin.as_str())] };
            self.line(&[lead, &[(ink, line)]].concat());
        }
    }

    pub fn note(&mut self, text: &str) {
        self.paragraph(&[(PLAIN, INDENT)], FAINT, text);
    }

    pub fn bar(&self, pct: f64, width: usize) -> String {
        let full = (pct.clamp(0.0, 100.0) / 100.0 * width as f64).round() as usize;
        (0..width).map(|column| if column < full { self.glyphs().full } else { self.glyphs().empty }).collect()
    }

    fn strip(&self, strip: &Strip, width: usize) -> String {
        let glyphs = self.glyphs();
        let glyph = |column: usize| match strip {
            Strip::Levels(values) => {
                let part = &values[column * values.len() / width..(column + 1) * values.len() / width];
                // Any work at all stands above the floor.
                let level = |pct: f64| if pct < 1.0 { 0 } else { (pct / 100.0 * 7.0).round().clamp(1.0, 7.0) as usize };
                Thinning::Mean
                    .of(part.iter().map(|value| (*value, 1.0)))
                    .map_or(glyphs.unknown, |pct| glyphs.levels[level(pct)])
            }
            Strip::Stretch(from, to) => {
                let first = ((from * width as f64).round() as usize).min(width - 1);
                if (first..((to * width as f64).round() as usize).max(first + 1)).contains(&column) {
                    glyphs.full
                } else {
                    glyphs.empty
                }
            }
        };
        (0..width).map(glyph).collect()
    }

    /// Nothing for a table without rows. Past `width`, its widest words are cut.
    pub fn table_within(&mut self, table: &Table, width: usize) {
        if table.rows.is_empty() {
            return;
        }
        self.blank();
        if let Some(title) = &table.title {
            self.paragraph(&[], BOLD, title);
        }
        let headings: Vec<(&str, bool)> = table.headings().collect();
        let cell_width =
            |column: usize| table.rows.iter().map(|row| self.clean(&row.cells[column]).width()).max().unwrap_or(0);
        let mut widths: Vec<usize> =
            headings.iter().enumerate().map(|(column, (heading, _))| cell_width(column).max(heading.width())).collect();
        let has_strips = table.rows.iter().any(|row| row.strip.is_some());
        let used = |widths: &[usize]| widths.iter().map(|width| width + GAP).sum::<usize>();
        while used(&widths) + if has_strips { STRIP_WIDTHS.start() + GAP } else { 0 } > width {
            // A UUID is of no use unless it is whole.
            let can_shrink = |&column: &usize| {
                !headings[column].1 && headings[column].0 != "UUID" && widths[column] > NARROWEST_COLUMN
            };
            let Some(widest) = (0..widths.len()).filter(can_shrink).max_by_key(|&column| widths[column]) else { break };
            widths[widest] -= 1;
        }
        let strip_width = width.saturating_sub(used(&widths) + GAP).clamp(*STRIP_WIDTHS.start(), *STRIP_WIDTHS.end());
        let laid_out = |page: &Self, cells: &mut dyn Iterator<Item = &str>, last: &str| {
            let padded = cells.zip(&widths).zip(&headings).map(|((cell, width), (_, is_number))| {
                let cell = shortened(&page.clean(cell), *width);
                let padding = " ".repeat(width - cell.width());
                if *is_number { format!("{INDENT}{padding}{cell}") } else { format!("{INDENT}{cell}{padding}") }
            });
            format!("{}{INDENT}{last}", padded.collect::<String>()).trim_end().to_owned()
        };
        let header = laid_out(
            self,
            &mut headings.iter().map(|(heading, _)| *heading),
            if has_strips { "over time" } else { "" },
        );
        if !header.is_empty() {
            self.line(&[(FAINT, &header)]);
        }
        for Row { cells, strip } in &table.rows {
            let strip = strip.as_ref().map(|strip| self.strip(strip, strip_width)).unwrap_or_default();
            self.line(&[(PLAIN, &laid_out(self, &mut cells.iter().map(String::as_str), &strip))]);
        }
        table.notes.iter().for_each(|note| self.note(note));
    }

    pub fn table(&mut self, table: &Table) {
        self.table_within(table, WIDTH);
    }
}

/// Keeps both ends, since names often differ only at the last.
pub fn shortened(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let fitting = |chars: &mut dyn Iterator<Item = char>, mut room: usize| -> Vec<char> {
        chars
            .take_while(|c| room.checked_sub(c.width().unwrap_or(0).max(1)).inspect(|left| room = *left).is_some())
            .collect()
    };
    let room = width.saturating_sub(2);
    let (head, tail) = (fitting(&mut text.chars(), room / 2), fitting(&mut text.chars().rev(), room - room / 2));
    head.into_iter().chain("..".chars()).chain(tail.into_iter().rev()).collect()
}
