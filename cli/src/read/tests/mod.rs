//! Files as people save them, and what each must give.

mod exports;

use clap::Parser;

use super::lines::MAX_ROW_BYTES;
use super::*;

type Pair = (Vec<u8>, Vec<u8>);

/// Every entry of `input` and the notes, or the message that stopped the reading.
pub fn all(input: &[u8], name: &str, options: &Options) -> Result<(Vec<Pair>, String), String> {
    let (mut entries, mut entry, mut notes) = (Vec::new(), Entry::default(), Notes::default());
    let read = Reader::open(input, Path::new(name), options, &mut notes).and_then(|mut reader| {
        while reader.next(&mut entry, &mut notes)? {
            entries.push((entry.key.clone(), entry.value.clone()));
        }
        Ok(())
    });
    let notes = Vec::from_iter(notes.iter()).join("\n");
    read.map_err(|problem| format!("{problem}\n{notes}")).map(|()| (entries, notes))
}

#[derive(Parser)]
struct Line {
    name: String,
    #[command(flatten)]
    options: Options,
}

/// Reads `input` as `farleaf load ARGS` would.
fn load(args: &str, input: impl AsRef<[u8]>) -> Result<(Vec<Pair>, String), String> {
    let line = Line::parse_from(["load"].into_iter().chain(args.split(' ')));
    all(input.as_ref(), &line.name, &line.options)
}

#[track_caller]
fn gives(args: &str, input: impl AsRef<[u8]>, expected: &[(&str, &str)]) -> String {
    let shown = input.as_ref().escape_ascii().to_string();
    let (entries, notes) = load(args, input).unwrap_or_else(|why| panic!("{shown}: {why}"));
    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
    let entries: Vec<_> = entries.iter().map(|(key, value)| (text(key), text(value))).collect();
    let expected: Vec<_> = expected.iter().map(|&(k, v)| (k.to_owned(), v.to_owned())).collect();
    assert_eq!(entries, expected, "{shown}");
    notes
}

#[track_caller]
fn stops(args: &str, input: impl AsRef<[u8]>, line: u64, advice: &str) {
    let why = load(args, input).map(|(entries, _)| entries.len()).unwrap_err();
    assert!(why.starts_with(&format!("line {line}: ")) && why.contains(advice), "{why}");
}

const FRUIT: &[(&str, &str)] = &[("pear", "12"), ("açaí", "7"), ("fig", "30")];

#[test]
fn a_table_gives_the_same_entries_however_it_was_saved() {
    let ways = [
        "pear,12\naçaí,7\nfig,30\n",
        "pear,12\r\naçaí,7\r\nfig,30\r\n",
        "pear,12\raçaí,7\rfig,30\r",
        "pear,12\r\naçaí,7\nfig,30",
        "\u{feff}pear,12\n\naçaí,7\n  \nfig,30\n\n,\n,\n",
        "pear,12,\naçaí,7,\nfig,30,\n",
        "\"pear\",\"12\"\n\"açaí\",\"7\"\n\"fig\",\"30\"\n",
        "\u{feff}\"name\",\"count\"\r\n\"pear\",12\r\n\"açaí\",7\r\n\"fig\",30\r\n",
        "key,value\npear,12\naçaí,7\nfig,30\n",
        "VALUE ,Key \n12,pear\n7,açaí\n30,fig\n",
        "# fruit,Unit Price (EUR)\npear,12\naçaí,7\nfig,30\n",
        "id,value,key\n1,12,pear\n2,7,açaí\n3,30,fig\n",
        "Fruit stock\n\nname,count\npear,12\naçaí,7\nfig,30\n",
        "Fruit stock,\n,\nname,count\npear,12\naçaí,7\nfig,30\n",
        "Fruit stock,\n,\npear,12\naçaí,7\nfig,30\n",
        "key,value,Remarks\npear,12,ripe\naçaí,7,\nfig,30,\n",
        "```csv\npear,12\naçaí,7\nfig,30\n```\n",
        "name,count\npear,12\n\u{feff}name,count\naçaí,7\nfig,30\n",
    ];
    for way in ways {
        for (delimiter, name) in [(",", "f.csv"), (";", "f.CSV"), ("\t", "f.tsv"), ("|", "f.txt")] {
            let text = way.replace(',', delimiter);
            for name in [name, "-"] {
                gives(name, &text, FRUIT);
                let bare = text.trim_start_matches('\u{feff}');
                let orders: [(_, fn(_) -> _); 2] =
                    [("le", u16::to_le_bytes), ("be", u16::to_be_bytes)];
                for (order, bytes) in orders {
                    let saved = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(bytes));
                    gives(name, saved(&format!("\u{feff}{bare}")), FRUIT);
                    gives(&format!("{name} --encoding utf-16{order}"), saved(bare), FRUIT);
                    stops(name, saved(bare), 1, "--encoding utf-16le or utf-16be");
                }
            }
        }
    }
    gives("-", "sep=;\npear;1,5\nfig;2,5\n", &[("pear", "1,5"), ("fig", "2,5")]);
    gives("- -d space", "pear 12\naçaí 7\nfig 30\n", FRUIT);
}

#[test]
fn odd_paths_are_kept_byte_for_byte() {
    let rows = [
        (r"/usr/lib/system-systemd\x2dcryptsetup.slice", "4096"),
        (r"C:\new\table\", "1"),
        ("/a, b; c | d", "2"),
        ("/say \"hi\"", "3"),
        ("\"Weird Al\" Yankovic", "4"),
        ("\"unclosed", "5"),
        ("\"quoted\"", "6"),
        (" padded ", " 7 "),
        ("Icon\r", "8"),
        ("#hash", "it's"),
        ("{\"a\":1}", "$'"),
        ("", "10"),
    ];
    let text: String = rows.iter().map(|(key, value)| format!("{key}\t{value}\n")).collect();
    gives("-", &text, &rows);
    gives("-", "\"unclosed\t1\nb\t2\n", &[("\"unclosed", "1"), ("b", "2")]);
    let (entries, notes) = load("-", b"caf\xe9\t\0\n").unwrap();
    assert_eq!(entries, [(b"caf\xe9".into(), b"\0".into())]);
    assert!(notes.contains("not UTF-8"));
}

#[test]
fn quotes_in_tsv_are_dropped_only_when_they_had_a_job_to_do() {
    gives("-", "a\t1\nb\t\"x\ty\"\n", &[("a", "1"), ("b", "x\ty")]);
    gives("-", "a\t1\n\"x\ny\"\t2\n", &[("a", "1"), ("x\ny", "2")]);
    gives("-", "a\t1\nb\t\"say \"\"hi\"\"\"\n", &[("a", "1"), ("b", "say \"hi\"")]);
    for unclear in ["a\t1\nb\t\"x\"\n", "a\t1\nb\t\"x\nc\ty\"\n"] {
        stops("-", unclear, 2, "--quoting none");
    }
    gives("- --quoting none", "a\t\"x\"\n", &[("a", "\"x\"")]);
    gives("- --quoting double", "a\t\"x\"\n", &[("a", "x")]);
    let late = "a\t1\n".repeat(SAMPLE_BYTES) + "b\t\"x\"\n";
    stops("-", late, SAMPLE_BYTES as u64 + 1, "--quoting double");
}

#[test]
fn only_the_escapes_that_scan_writes_are_decoded_unasked() {
    gives("-", "a\t$'x\\ty'\n", &[("a", "x\ty")]);
    stops("-", "a\t$'x'\n", 1, "--quoting scan");
    gives("- --quoting scan", "a\t$'x'\n", &[("a", "x")]);
    gives("- --quoting none", "a\t$'x\\ty'\n", &[("a", "$'x\\ty'")]);
    gives("-", "a,$'x\\ty'\n", &[("a", "$'x\\ty'")]);
}

#[test]
fn csv_quoting_is_strict() {
    gives(
        "f.csv",
        "\"a,b\",\"x\r\n\r\n\"\"y\"\"\"\r\n5\" disk,\n",
        &[("a,b", "x\r\n\r\n\"y\""), ("5\" disk", "")],
    );
    stops("f.csv", "a,1\nb,2\n\"c\"d,3\n", 3, "text follows a closing quote");
    stops("f.csv", "a,1\nb,2\nc,\"3\nd,4\n", 3, "does not close before the end");
    stops("f.csv", "a,\"1\n1\"\nb,2\nc,3,3\n", 4, "has 3 columns, but line 1 has 2");
}

#[test]
fn spaces_after_commas_need_a_decision() {
    let text = "a, \"x, y\" \nb , z\n";
    stops("f.csv", text, 1, "--trim");
    gives("f.csv --trim", text, &[("a", "x, y"), ("b", "z")]);
    gives("f.csv --no-trim", "a, x\n", &[("a", " x")]);
    gives("f.csv", "a,x\nb, y\nc,z\n", &[("a", "x"), ("b", " y"), ("c", "z")]);
}

#[test]
fn two_possible_delimiters_need_a_decision() {
    let prices = [("a", "1,5"), ("b", "2,5")];
    stops("f.csv", "a;1,5\nb;2,5\n", 1, "--delimiter semicolon");
    stops("f.csv", "Stock, final\na;1,5\nb;2,5\n", 2, "--delimiter semicolon");
    gives("f.csv -d ;", "a;1,5\nb;2,5\n", &prices);
    gives("f.csv", "name;price\na;1,5\nb;2,5\n", &prices);
    gives("f.csv", "a,x;y\nb,z\n", &[("a", "x;y"), ("b", "z")]);
    gives("-", "a,x\ty\nb,z\n", &[("a", "x\ty"), ("b", "z")]);
    stops("-", "a,\"x\ty\"\nb,\"y\tz\"\n", 1, "--delimiter comma");
    stops("-", "a 1\nb 2\n", 1, "--delimiter");
}

#[test]
fn a_first_row_that_may_be_a_header_is_never_passed_over_or_loaded_in_silence() {
    let text = "sorte,menge\npear,12\naçaí,7\nfig,30\n";
    stops("-", text, 1, "--header or --no-header");
    gives("- --header", text, FRUIT);
    assert_eq!(load("- --no-header", text).unwrap().0.len(), 4);
    assert!(gives("-", "key\tvalue\na\tb\n", &[("a", "b")]).contains("--no-header"));
    assert!(gives("-", "pear\tgreen\n", &[("pear", "green")]).contains("--header"));
    for only_a_header in ["key\tvalue\n", "key,value\n", "id\tname\n"] {
        assert!(gives("-", only_a_header, &[]).contains("--no-header"));
    }
    gives("- --keys-only", "name\n", &[("name", "")]);
    gives("-", "b,NaN\na,1\nc,2\n", &[("b", "NaN"), ("a", "1"), ("c", "2")]);
    gives("-", "key a\tvalue a\nkey b\tvalue b\n", &[("key a", "value a"), ("key b", "value b")]);
    gives("-", "host\tlocalhost\nport\t80\n", &[("host", "localhost"), ("port", "80")]);
    assert_eq!(gives("-", "k1\tv1\nk2\tv2\n", &[("k1", "v1"), ("k2", "v2")]), "");
}

#[test]
fn a_header_may_name_a_column_with_a_year_or_a_number() {
    let below = "\npear,12\naçaí,7\nfig,30\n";
    for header in ["sku,2023", "Product name,2023-01", "sku,31/12/2023", "sku,2023 sales"] {
        let text = format!("{header}{below}");
        stops("f.csv", &text, 1, "--header or --no-header");
        stops("-", text.replace(',', "\t"), 1, "--header or --no-header");
        gives("f.csv --header", &text, FRUIT);
        assert_eq!(load("f.csv --no-header", &text).unwrap().0.len(), 4);
    }
    stops("- --value-format u64", format!("sku,2023{below}"), 1, "--header or");
    stops("- --key 1 --value 3", "sku,2022,2023\npear,1,2\nfig,3,4\n", 1, "--header or");
    stops("-", "artikel,2023\n1001,12\n1002,7\n", 1, "--header or");
    stops("-", "sku,FY2023\npear,good\nfig,poor\n", 1, "--header or");

    let notes = |text: &str| load("-", text).unwrap().1;
    for header in ["artikel,2023", "sku,1", "sku,% sold"] {
        assert!(notes(&format!("{header}{below}")).contains("pass --header"), "{header}");
    }
    for text in ["sku,2023\n", "sku,Q1\npear,good\n", "title,2023\nAlien,1979\nHeat,1995\n"] {
        assert!(notes(text).contains("pass --header"), "{text}");
    }
    for text in ["Alien,1979\nHeat,1995\n", "/usr\t2048\n/usr/bin\t12\n", below] {
        assert_eq!(notes(text), "", "{text}");
    }
}

#[test]
fn what_stands_above_a_table_is_skipped_only_if_it_cannot_be_data() {
    let bare = "Fruit stock\npear\t12\naçaí\t7\nfig\t30\n";
    stops("-", bare, 1, "--skip 1");
    gives("- --skip 1", bare, FRUIT);
    assert!(gives("-", bare.replacen('\n', "\n\n", 1), FRUIT).contains("skipped as a title"));
    let details = "Exported,2024-05-01\nBy,ann\n\nname,count\npear,12\naçaí,7\nfig,30\n";
    stops("-", details, 4, "--skip 3");
    gives("- --skip 3", details, FRUIT);
    gives("- --key name --value count", details, FRUIT);
    assert!(load("-", "Export\t2024\nkey\tvalue\na\tx\n").unwrap().1.contains("--skip 1"));
    stops("-", "a\t1\n# comment\nb\t2\n", 2, "has 1 column");
    gives("-", "a\t\nb\t1\n", &[("a", ""), ("b", "1")]);
    let notes = load("-", "name,size\n,kg\npear,12\nfig,30\nTotal,42\n").unwrap().1;
    assert!(notes.contains("units") && notes.contains("empty key") && notes.contains("totals"));
}

#[test]
fn columns_are_chosen_by_name_or_number() {
    let text = "id,Name,size\n1,pear,12\n2,açaí,7\n3,fig,30\n";
    stops("-", text, 1, "--key and --value");
    gives("- --key name --value size", text, FRUIT);
    gives("- --key 2 --value 3", text, FRUIT);
    gives("- --key 2", "12,pear\n", &[("pear", "12")]);
    gives("- --key id --whole-row", "id,a,b\n1,\"x\",y\n", &[("1", "1,\"x\",y")]);
    gives("- --keys-only", "a,1\nb 2\n", &[("a,1", ""), ("b 2", "")]);
    stops("- --key nam --value size", text, 1, "no column is named `nam`");
    stops("- --key 4 --value 0", text, 1, "from 1 to 3");
    stops("- --key a --value b", "a,a,b\n1,2,3\n", 1, "both named");
    stops("-", "a,1,\n".repeat(40) + "b,2,x\n", 41, "column 3");
}

#[test]
fn json_members_that_are_not_strings_keep_their_spelling() {
    let text = "\u{feff}{\"key\":\"a\\n\",\"value\":1.10}\r\n \n{ \"value\" : [1e999, {}] , \"key\" : 7 }\n[\"c\",null]";
    gives("-", text, &[("a\n", "1.10"), ("7", "[1e999, {}]"), ("c", "null")]);
    gives("- --key id --value v", "{\"id\":1,\"x\":2,\"v\":\"é\"}", &[("1", "é")]);
    gives("-", "{\"key\":\"a\",\t\"value\":1}\n", &[("a", "1")]);
    gives("- --key id --whole-row", "{\"id\": 1}\n", &[("1", "{\"id\": 1}")]);
    gives("-", "{\"key_hex\":\"00\",\"Value\":\"\"}", &[("\0", "")]);
}

#[test]
fn json_that_is_not_one_record_a_line_is_named_as_such() {
    for document in
        ["[\n{\"key\":1}\n]", "{\n\"key\":1\n}", "[{\"key\":1},{\"key\":2}]", "[{\"key\":1},\n"]
    {
        stops("-", document, 1, "jq -c");
    }
    let good = "{\"key\":1,\"value\":2}\n";
    stops("-", format!("// export\n{good}"), 1, "--skip 1");
    stops("-", format!("{good}{{\"key\":1,\"value\":2,}}"), 2, "is not JSON");
    stops("-", format!("{good}{{\"key\":1,\"key\":2,\"value\":2}}"), 2, "twice");
    stops("-", format!("{good}{{\"id\":1}}"), 2, "only `id`; choose with --key");
    stops("-", format!("{good}{{\"key\":null,\"value\":2}}"), 2, "the key is null");
    stops("-", format!("{good}{{\"key\":[]}}"), 2, "not a string or a number");
    stops("-", format!("{good}{{\"key\":\"\\ud800\",\"value\":2}}"), 2, "surrogate");
}

#[test]
fn each_limit_is_refused_with_its_line() {
    let after = |row: String| format!("a\t1\nb\t2\n{row}\n");
    assert_eq!(
        load("-", after(format!("{}\t{}", "k".repeat(512), "v".repeat(1 << 20)))).unwrap().0.len(),
        3
    );
    stops("-", after("k".repeat(513) + "\tv"), 3, "513 bytes; the limit is 512");
    stops("-", after(format!("k\t{}", "v".repeat((1 << 20) + 1))), 3, "the limit is 1048576");
    stops("-", after("x".repeat(MAX_ROW_BYTES)), 3, "limit of 8 MiB");
    stops("-", after("x\t".repeat(20_000)), 3, "limit of 16384 columns");
    stops("f.csv", format!("a,1\nb,2\nc,\"{}", "xxxxxxx\n".repeat(1 << 21)), 3, "within 8 MiB");
    stops("- --key-format u64", "1\ta\n2\tb\n3.0\tc\n", 3, "not a whole number");
}

#[test]
fn a_line_that_never_ends_is_refused() {
    let options = Options { format: Some(Format::Tsv), ..Options::default() };
    let problem = Reader::open(io::repeat(b'x'), Path::new("-"), &options, &mut Notes::default())
        .err()
        .unwrap();
    assert!(problem.to_string().contains("limit of 8 MiB"), "{problem}");
}

#[test]
fn files_that_are_not_text_are_named() {
    assert!(load("-", b"\x1f\x8b\x08\0\t\n").unwrap_err().contains("zcat"));
    assert!(load("-", crate::dump::MAGIC).unwrap_err().contains("farleaf restore"));
    stops("-", b"\xff\xfe\0\0a\0\0\0\t\0\0\0b\0\0\0", 1, "UTF-32");
    assert_eq!(load("- --encoding bytes", b"\xff\xfe\t1").unwrap().0[0].0, b"\xff\xfe");
}

#[test]
fn text_is_converted_from_the_encoding_that_is_named() {
    gives("- --encoding windows-1252", b"caf\xe9\t\x80\n", &[("café", "€")]);
    gives("- --encoding latin1", b"{\"key\":\"\xe9\",\"value\":1}", &[("é", "1")]);
    gives("- --encoding shift_jis", b"\x83\x5c\t1\n", &[("ソ", "1")]);
    gives("- --encoding windows-1252", "\u{feff}café\t1\n", &[("café", "1")]);
    gives("- --keys-only", b"\xff\xfe", &[]);
    let cut_short = b"\xff\xfea\0\t\x001\0\n\0b\0\t\x002\0c";
    assert!(gives("-", cut_short, &[("a", "1"), ("b", "2\u{fffd}")]).contains("line 2 has U+FFFD"));
}

#[test]
fn a_blank_row_is_not_dropped_in_silence() {
    assert!(gives("-", "a,1\n ,\n", &[("a", "1")]).contains("line 2 has only blank fields"));
    gives("- --keep-blank", "a,1\n\n ,\n", &[("a", "1"), (" ", "")]);
}

#[test]
fn no_input_causes_a_panic() {
    let pieces: Vec<&str> =
        "\t \t \n \n \r , ; \" \" $' ' \\ { } [ ] : key value 1 a \0 \u{feff} sep="
            .split(' ')
            .collect();
    let flags = [
        "-",
        "f.csv",
        "f.jsonl",
        "- --header",
        "- --trim",
        "- --key 2",
        "- --key key",
        "- --keys-only",
        "- --whole-row",
        "- --hex",
        "- -d space --trim",
        "- --quoting postgres",
        "- --quoting mysql --keep-blank",
        "- --quoting mysql-csv --on-null skip",
    ];
    let mut loaded = 0;
    for flags in flags {
        let line = Line::parse_from(["load"].into_iter().chain(flags.split(' ')));
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let text: String =
                (0..rng.usize(..14)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            loaded += usize::from(all(text.as_bytes(), &line.name, &line.options).is_ok());
        }
    }
    assert!(loaded > 1000, "only {loaded} inputs got past the checks");
}
