//! All rows of all folders as one data frame.

use anyhow::Result;
use polars::prelude::{Column, CsvWriter, DataFrame, NamedFrom, SerWriter, Series, SortMultipleOptions};

use super::entry::{Arm, Entry, Judged, Row};
use crate::report::text::one_line;

type Place<'a> = (&'a Entry, &'a Arm, &'a Row);

pub struct DeviceSummary {
    pub device: String,
    pub model: String,
    pub folders: u32,
    pub prompt_tps: Option<f64>,
    pub decode_tps: Option<f64>,
}

/// One for each folder, arm, cell and metric.
pub struct Rows<'a>(Vec<Place<'a>>);

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(text: &str) -> String {
    let text = one_line(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

impl<'a> Rows<'a> {
    pub fn of(entries: &'a [Entry]) -> Self {
        let of_entry =
            |entry: &'a Entry| entry.arms.iter().flat_map(move |arm| arm.rows.iter().map(move |row| (entry, arm, row)));
        Self(entries.iter().flat_map(of_entry).collect())
    }

    fn column<T>(&self, name: &str, value: impl Fn(Place<'a>) -> T) -> Column
    where
        Series: NamedFrom<Vec<T>, [T]>,
    {
        Series::new(name.into(), self.0.iter().copied().map(value).collect::<Vec<T>>()).into()
    }

    fn texts(&self, name: &str, value: &dyn Fn(Place<'a>) -> Option<&'a str>) -> Column {
        self.column(name, |place| value(place).map(as_text))
    }

    fn judgements(&self, prefix: &str, judged: fn(&Row) -> Option<Judged>) -> [Column; 4] {
        let figure = |name, figure: fn(Judged) -> Option<f64>| {
            self.column(&format!("{prefix}{name}"), |(_, _, row)| judged(row).and_then(figure))
        };
        [
            figure("ratio", |row| row.ratio),
            figure("low", |row| row.low),
            figure("high", |row| row.high),
            self.texts(&format!("{prefix}verdict"), &|(_, _, row)| Some(judged(row)?.verdict.name())),
        ]
    }

    /// Sorted by device and model.
    pub fn by_device(&self) -> Result<Vec<DeviceSummary>> {
        let medians = |cell, metric| {
            self.column(metric, |(_, arm, row)| {
                (row.cell == cell && row.metric == metric && arm.breakdown.is_none()).then_some(row.summary.median)
            })
        };
        let frame = DataFrame::new_infer_height(vec![
            self.column("device", |(entry, ..)| entry.device.clone()),
            self.column("model", |(entry, ..)| entry.model.clone()),
            self.column("folder", |(entry, ..)| entry.folder.clone()),
            medians("4K", "prompt_tps"),
            medians("chat", "decode_tps"),
        ])?;
        let sorted = frame.sort(["device", "model"], SortMultipleOptions::default())?;
        let groups = sorted.group_by_stable(["device", "model"])?;
        #[allow(deprecated, reason = "their successors are in the lazy engine, which takes many minutes to build")]
        let (counts, best) =
            (groups.clone().select(["folder"]).n_unique()?, groups.select(["prompt_tps", "decode_tps"]).max()?);
        let summary = |group| {
            let text = |name| anyhow::Ok(best.column(name)?.str()?.get(group).unwrap_or_default().to_owned());
            Ok(DeviceSummary {
                device: text("device")?,
                model: text("model")?,
                folders: counts.column("folder_n_unique")?.u32()?.get(group).unwrap_or_default(),
                prompt_tps: best.column("prompt_tps_max")?.f64()?.get(group),
                decode_tps: best.column("decode_tps_max")?.f64()?.get(group),
            })
        };
        (0..best.height()).map(summary).collect()
    }

    pub fn csv(&self) -> Result<Vec<u8>> {
        let mut columns = vec![
            self.texts("date", &|(entry, ..)| Some(&entry.date)),
            self.texts("folder", &|(entry, ..)| Some(&entry.folder)),
            self.texts("device", &|(entry, ..)| Some(&entry.device)),
            self.texts("model", &|(entry, ..)| Some(&entry.model)),
            self.column("synthetic", |(entry, ..)| entry.synthetic),
            self.texts("arm", &|(_, arm, _)| Some(&arm.name)),
            self.texts("cell", &|(.., row)| Some(&row.cell)),
            self.texts("metric", &|(.., row)| Some(row.metric)),
            self.texts("cpu", &|(_, arm, _)| arm.cpu.as_deref()),
            self.texts("os", &|(_, arm, _)| arm.os.as_deref()),
            self.texts("tool", &|(_, arm, _)| arm.tool.as_deref()),
            self.texts("engine_version", &|(_, arm, _)| arm.engine_version.as_deref()),
            self.column("boots", |(_, arm, _)| arm.boots),
            self.column("median", |(.., row)| row.summary.median),
            self.column("min", |(.., row)| row.summary.min),
            self.column("max", |(.., row)| row.summary.max),
            self.column("n", |(.., row)| row.summary.n as u32),
        ];
        columns.extend(self.judgements("", |row| row.raw));
        columns.extend(self.judgements("corrected_", |row| row.corrected));
        columns.extend([
            self.texts("parity", &|(_, arm, _)| arm.parity.as_deref()),
            self.texts("pull_request", &|(entry, ..)| entry.pull_request.as_deref()),
            self.texts("note", &|(entry, ..)| entry.note.as_deref()),
            self.texts("breakdown", &|(_, arm, _)| arm.breakdown.as_deref()),
        ]);
        let mut csv = Vec::new();
        CsvWriter::new(&mut csv).finish(&mut DataFrame::new_infer_height(columns)?)?;
        Ok(csv)
    }
}
