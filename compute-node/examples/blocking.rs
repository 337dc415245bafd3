//! Puts, gets and scans from one thread. Run it with `cargo run --example blocking`.

use farleaf::Client;
use memory_server::LocalCluster;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Two memory servers inside this process. A real program takes its cluster's URL instead.
    let cluster = LocalCluster::start(2)?;
    let client = Client::connect(cluster.url())?;
    let fruit = client.open_tree("fruit")?;

    fruit.put("pear", "green")?;
    fruit.put_many(&[("plum", "purple"), ("fig", "brown")])?;
    assert_eq!(fruit.get("pear")?.as_deref(), Some(b"green".as_slice()));

    // A compare-and-swap that expects no value is a put-if-absent.
    let taken = fruit.compare_and_swap("pear", None, Some(b"red"))?;
    assert!(taken.is_err());

    for entry in fruit.prefix("p") {
        let (name, colour) = entry?;
        println!("{} is {}", str::from_utf8(&name)?, str::from_utf8(&colour)?);
    }

    assert!(fruit.delete("fig")?);
    assert_eq!(fruit.count()?, 2);
    Ok(())
}
