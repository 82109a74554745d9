//! `strata doctor`: the machine's cards, the chosen device's kernels against the reference, and the speed of its raw matmuls.

use std::io::Write;

use anyhow::{Result, ensure};
use serde_json::json;
use strata_kernels::backend::Bandwidths;
use strata_kernels::quant::Format;
use strata_kernels::{conformance, gpu};

use crate::settings::{DEFAULT_MODEL, HyperConnections, Settings};
use crate::timing::{self, MatmulTiming};
use crate::{load, models};

#[derive(clap::Args)]
pub struct Arguments {
    /// Time the products, and leave out the checks of the other kernels
    #[arg(long)]
    products_only: bool,

    /// Compile every kernel for an architecture, such as gfx1031 or sm_86, and list what each takes; needs no card
    #[arg(long, value_name = "ARCH", conflicts_with_all = ["products_only", "json"])]
    compile: Option<String>,

    /// With --compile, only the kernels of these conformance cases, such as experts/Q2_0/
    #[arg(long, value_name = "PREFIXES", value_delimiter = ',', requires = "compile")]
    cases: Vec<String>,

    /// Print one JSON object instead of text, with any failures inside it
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { products_only, compile, cases, json, settings } = arguments;
    if let Some(architecture) = compile {
        return list_kernels(&architecture, &cases, &settings);
    }
    // The default model's shapes are known, so that a first check downloads nothing.
    let model = (settings.model != DEFAULT_MODEL).then(|| load::open_weights(&settings.model)).transpose()?;
    let config = model.as_ref().map(models::config_of).transpose()?;
    let cards: Vec<String> = if products_only { Vec::new() } else { gpu::inventory().iter().map(card_line).collect() };
    let mut out = std::io::stdout().lock();
    // At once, since a card that is broken may end or hang what follows.
    cards.iter().filter(|_| !json).try_for_each(|card| writeln!(out, "{card}"))?;
    let mut unusable = Vec::new();
    // A case's bound is for its own weights. The kernels for Q8_0 have their own cases.
    let settings = Settings { hyper_connections: HyperConnections::File, ..settings };
    let device = load::open_device_noting(&settings, |why| unusable.push(why.to_string()))?;
    let about = device.description();

    let cases = conformance::cases().into_iter().filter(|case| !products_only && !case.name.starts_with("large/"));
    let checks: Vec<_> =
        cases.map(|case| case.check(&*device).err().map(|error| format!("{}: {error}", case.name))).collect();
    let failures: Vec<&String> = checks.iter().flatten().collect();

    let mixes = load::mixes_on(about, &settings)?;
    let tokens = if about.free_vram.is_some() { 4096 } else { 128 };
    let mut matmuls = Vec::new();
    for shape in timing::prompt_shapes(config.as_ref()) {
        for format in [Format::F16, Format::BF16, Format::Q8_0] {
            matmuls.extend(timing::time_matmul(&*device, shape, format, tokens));
        }
    }

    if json {
        let report = json!({
            "schema": 1,
            "version": crate::VERSION,
            "backend": about.backend,
            "device": about.name,
            "kernels": about.kernels,
            "compiler": about.compiler,
            "prompt_activations": about.prompt_activations,
            "free_vram_bytes": about.free_vram,
            "cards": cards,
            "unusable_cards": unusable,
            "mixes": mixes,
            "checks": checks.len(),
            "failures": failures,
            "products": matmuls,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "strata {}\ndevice: {} ({}, {})", crate::VERSION, about.name, about.backend, about.kernels)?;
    unusable.iter().try_for_each(|why| writeln!(out, "a card was passed over: {why}"))?;
    about.compiler.iter().try_for_each(|compiler| writeln!(out, "kernel compiler: {compiler}"))?;
    about.prompt_activations.iter().try_for_each(|kind| writeln!(out, "prompt activations: {kind}"))?;
    about.free_vram.iter().try_for_each(|bytes| writeln!(out, "free VRAM: {} MiB", bytes >> 20))?;
    if let Some(Bandwidths { vram, link }) = device.bandwidths()? {
        writeln!(out, "bandwidth: {:.0} GB/s in VRAM, {:.1} GB/s from RAM to the card", vram / 1e9, link / 1e9)?;
    }
    if !products_only {
        writeln!(out, "kernels: {} of {} cases agree with the reference", checks.len() - failures.len(), checks.len())?;
        failures.iter().try_for_each(|failure| writeln!(out, "  {failure}"))?;
        writeln!(out, "\nFlash-Next's published mixes on this device, estimated from their sizes:")?;
        mixes.iter().try_for_each(|mix| writeln!(out, "  {:<52} {}", mix.model, fit_text(mix)))?;
    }
    let title = format!("product of {tokens} tokens");
    writeln!(out, "\n{title:<36} {:>7} {:>6} {:>9} {:>8} {:>8}", "weights", "output", "ms", "TFLOP/s", "error")?;
    matmuls.iter().try_for_each(|matmul| writeln!(out, "{}", row(matmul)))?;
    let wrong = failures.len() + matmuls.iter().filter(|matmul| matmul.error.is_some()).count();
    let has_fallback = about.free_vram.is_some() && about.kernels != gpu::Tier::Portable.name();
    let remedy = if has_fallback { ", and try --kernels portable" } else { "" };
    ensure!(wrong == 0, "{wrong} checks failed: report them with the text above{remedy}");
    ensure!(unusable.is_empty() || about.free_vram.is_some(), "only the CPU was checked: {}", unusable.join("; "));
    Ok(())
}

fn fit_text(mix: &load::MixFit) -> String {
    match (mix.runs, mix.on_disk_gb) {
        (false, _) => "needs more VRAM".into(),
        (true, 0) => "fits".into(),
        (true, gigabytes) => format!("runs slowly, with {gigabytes} GB read from disk as needed"),
    }
}

fn card_line(card: &gpu::FoundCard) -> String {
    let about = card.about.as_ref().map(|about| format!("{about}; ")).unwrap_or_default();
    let state =
        card.tier.as_ref().map_or_else(|why| format!("unusable: {why}"), |tier| format!("{} tier", tier.name()));
    format!("--backend {} --gpu {}: {about}{state}", card.vendor.backend(), card.index)
}

fn list_kernels(architecture: &str, cases: &[String], settings: &Settings) -> Result<()> {
    let prefixes: Vec<&str> = cases.iter().map(String::as_str).collect();
    let listing =
        gpu::compile_for(architecture, settings.kernels.tiers(), settings.prompt_activations.chosen(), &prefixes)?;
    ensure!(!listing.kernels.is_empty(), "no conformance case begins with {}", cases.join(" or "));
    let mut out = std::io::stdout().lock();
    writeln!(out, "{architecture}, {} tier, {}", listing.tier, listing.compiler)?;
    writeln!(out, "{:<17} registers spilled B shared B capped {:<12} variant", "kernel", "code hash")?;
    for variant in &listing.kernels {
        let (capped, hash) = (if variant.capped { "yes" } else { "no" }, variant.code_hash());
        for gpu::Usage { kernel, registers, spilled_bytes, shared_bytes } in &variant.usage {
            let name = &variant.name;
            writeln!(
                out,
                "{kernel:<17} {registers:>9} {spilled_bytes:>9} {shared_bytes:>8} {capped:>6} {hash} {name}"
            )?;
        }
    }
    Ok(())
}

fn row(matmul: &MatmulTiming) -> String {
    let MatmulTiming { shape, tokens, input_type, output_type, .. } = matmul;
    let name = format!("{} {} x {}", shape.name, shape.inputs, shape.outputs);
    let figures = match (&matmul.error, matmul.ms, matmul.relative_error) {
        (None, Some(ms), Some(error)) => {
            let teraflops = 2.0 * (tokens * shape.inputs * shape.outputs) as f64 / ms / 1e9;
            format!("{ms:>9.3} {teraflops:>8.2} {error:>8.1e}")
        }
        (error, ..) => format!("failed: {}", error.as_deref().unwrap_or_default()),
    };
    format!("{name:<36} {input_type:>7} {output_type:>6} {figures}")
}
