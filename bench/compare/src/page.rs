//! Rewrites the marked parts of the page, and nothing else.

use std::fs;
use std::path::Path;

use crate::row::Table;
use crate::{Result, plot};

/// Replaces the table called `name`, and its plot in the folder `performance` beside the page.
pub fn rewrite(page: &Path, name: &str, table: &Table) -> Result<()> {
    let mut body = format!("{}Measured on {}.\n", table.markdown(), machine());
    let old = fs::read_to_string(page).map_err(|error| format!("cannot read {page:?}: {error}"))?;
    let plot = format!("performance/{name}.svg");
    let plotted = table.rows.len() > 2;
    if plotted {
        body += &format!("\n![The table's ratios]({plot})\n");
    }
    let new =
        splice(&old, name, &body).ok_or_else(|| format!("{page:?} has no marks for {name}"))?;
    if plotted {
        fs::create_dir_all(page.with_file_name("performance"))?;
        fs::write(page.with_file_name(plot), plot::svg(table))?;
    }
    let draft = page.with_extension("md.new");
    fs::write(&draft, new)?;
    Ok(fs::rename(draft, page)?)
}

fn splice(page: &str, name: &str, body: &str) -> Option<String> {
    let (open, close) = (format!("<!-- compare {name} -->"), format!("<!-- end {name} -->"));
    let (before, rest) = page.split_once(&open)?;
    let (_, after) = rest.split_once(&close)?;
    Some(format!("{before}{open}\n{body}{close}{after}"))
}

fn machine() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let virtual_machine = if info.contains(" hypervisor") { ", in a virtual machine" } else { "" };
    format!(
        "{cores} cores of {}{virtual_machine}",
        model.map_or("an unnamed CPU", |model| model.1.trim())
    )
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::Group;

    #[test]
    fn the_page_has_marks_for_every_table() {
        let page = include_str!("../../../docs/performance.md");
        for name in Group::value_variants().iter().map(|group| group.name()) {
            assert!(splice(page, &name, "").is_some(), "no marks for {name}");
        }
    }

    #[test]
    fn only_the_text_between_the_marks_changes() {
        let page =
            |shm| format!("a\n<!-- compare shm -->\n{shm}<!-- end shm -->\nb <!-- compare tcp -->");
        assert_eq!(splice(&page("old\n"), "shm", "new\n"), Some(page("new\n")));
        assert_eq!(splice(&page("old\n"), "tcp", "new\n"), None);
    }
}
