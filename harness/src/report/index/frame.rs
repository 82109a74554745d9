//! All rows of all folders as one table.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::entry::{Arm, Entry, Judged, Row};
use crate::analyse::summary::highest;
use crate::report::text::one_line;

type Place<'a> = (&'a Entry, &'a Arm, &'a Row);

pub struct Rows<'a>(Vec<Place<'a>>);

pub struct DeviceSummary {
    pub device: String,
    pub model: String,
    pub folders: usize,
    pub prompt_tps: Option<f64>,
    pub decode_tps: Option<f64>,
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(text: &str) -> String {
    let text = one_line(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

impl<'a> Rows<'a> {
    pub fn of(entries: &'a [Entry]) -> Result<Self> {
        let of_entry =
            |entry: &'a Entry| entry.arms.iter().flat_map(move |arm| arm.rows.iter().map(move |row| (entry, arm, row)));
        Ok(Self(entries.iter().flat_map(of_entry).collect()))
    }

    pub fn by_device(&self) -> Result<Vec<DeviceSummary>> {
        let mut groups: BTreeMap<_, Vec<Place>> = BTreeMap::new();
        for place in &self.0 {
            groups.entry((&place.0.device, &place.0.model)).or_default().push(*place);
        }
        let summaries = groups.into_iter().map(|((device, model), places)| {
            let best = |cell, metric| {
                highest(
                    places
                        .iter()
                        .map(|place| place.2)
                        .filter(|row| row.cell == cell && row.metric == metric)
                        .map(|row| row.summary.median),
                )
            };
            let folders = places.iter().map(|place| &place.0.folder).collect::<BTreeSet<_>>().len();
            DeviceSummary {
                device: device.clone(),
                model: model.clone(),
                folders,
                prompt_tps: best("4K", "prompt_tps"),
                decode_tps: best("chat", "decode_tps"),
            }
        });
        Ok(summaries.collect())
    }

    pub fn csv(&mut self) -> Result<Vec<u8>> {
        let mut csv = "date,folder,device,model,synthetic,arm,cell,metric,cpu,os,tool,engine_version,boots,median,min,max,n,ratio,low,high,\
            verdict,corrected_ratio,corrected_low,corrected_high,corrected_verdict,parity,pull_request,note\n".to_owned();
        let quoted = |text: &str| {
            Some(as_text(text))
                .filter(|text| text.contains([',', '"']))
                .map_or(as_text(text), |text| format!("\"{}\"", text.replace('"', "\"\"")))
        };
        let optional = |text: &Option<String>| text.as_deref().map(quoted).unwrap_or_default();
        let judged = |row: Option<Judged>| {
            row.map_or(",,,".into(), |row| {
                [row.ratio, row.low, row.high]
                    .map(|ratio| ratio.map_or(",".into(), |ratio| format!("{ratio},")))
                    .concat()
                    + row.verdict.name()
            })
        };
        for (entry, arm, row) in &self.0 {
            let place = [
                &entry.date,
                &entry.folder,
                &entry.device,
                &entry.model,
                &entry.synthetic.to_string(),
                &arm.name,
                &row.cell,
                row.metric,
            ];
            let figures = [f64::from(arm.boots), row.summary.median, row.summary.min, row.summary.max, row.summary.n];
            let fields = [
                place.map(quoted).join(","),
                [&arm.cpu, &arm.os, &arm.tool, &arm.engine_version].map(optional).join(","),
                figures.map(|figure| figure.to_string()).join(","),
                judged(row.raw),
                judged(row.corrected),
                [&arm.parity, &entry.pull_request, &entry.note].map(optional).join(","),
            ];
            csv += &(fields.join(",") + "\n");
        }
        Ok(csv.into_bytes())
    }
}
