//! Exports as PostgreSQL 15, MariaDB 10.11, sqlite3 and pandas write them.

use super::{gives, load, stops};

const TABLE: &[(&str, &str)] = &[("k1", "first\nsecond"), ("k2", ""), ("k3", r"D:\data")];

#[test]
fn one_table_gives_the_same_entries_from_each_program() {
    for (flags, export) in [
        ("- --quoting postgres", "k1\tfirst\\nsecond\nk2\t\\N\nk3\tD:\\\\data\n"),
        ("- --quoting postgres", "key|value\r\nk1|first\\nsecond\r\nk2|\\N\r\nk3|D:\\\\data\r\n"),
        ("- --quoting mysql", "k1\tfirst\\\nsecond\nk2\t\\N\nk3\tD:\\\\data\n"),
        ("- --quoting mysql", "k1,first\nsecond\r\nk2,\\N\r\nk3,D:\\\\data\r\n"),
        (
            "- --quoting mysql-csv",
            "\"k1\",\"first\\\nsecond\"\n\"k2\",\\N\n\"k3\",\"D:\\\\data\"\n",
        ),
        (
            "- --quoting mysql --null-text NULL",
            "key\tvalue\nk1\tfirst\\nsecond\nk2\tNULL\nk3\tD:\\\\data\n",
        ),
        ("-", "key,value\r\nk1,\"first\nsecond\"\r\nk2,\r\nk3,D:\\data\r\n"),
        ("-", "key\tvalue\nk1\t\"first\nsecond\"\nk2\t\nk3\tD:\\data\n"),
        ("-", ",key,value\n0,k1,\"first\nsecond\"\n1,k2,\n2,k3,D:\\data\n"),
    ] {
        gives(flags, export, TABLE);
    }
}

#[test]
fn each_escape_is_decoded_as_its_database_would() {
    let postgres = |field: &str, bytes| {
        gives("- --quoting postgres", format!("k\t{field}\n"), &[("k", bytes)])
    };
    postgres(r"\b\f\n\r\t\v\\N", "\x08\x0c\n\r\t\x0b\\N");
    postgres(r"\101\0\1018\x41\x4z\xz\Z", "A\0A8A\x04zxzZ");
    let mysql = |field: &str, bytes| {
        gives("- --quoting mysql", format!("j\t\nk\t{field}\n"), &[("j", ""), ("k", bytes)])
    };
    mysql(r"\01\Z\b\f\x41\\N", "\x001\x1a\x08fx41\\N");
    mysql("a\\\tb\r\\\nc\r", "a\tb\r\nc\r");
    mysql("a\\\n", "a\n");
    gives("- --quoting mysql", "k,g\\\r\nh\\\r\r\n", &[("k", "g\r\nh\r")]);
    gives(
        "- --quoting mysql-csv",
        "\"k,\",\"\\\"q\\\"\"\n\"\\\\N\",\"\"\n",
        &[("k,", "\"q\""), ("\\N", "")],
    );
    gives("- --quoting postgres", "a\t1\n\t\n", &[("a", "1"), ("", "")]);
    stops("- --quoting mysql", "a\t1\nb\t2\nc\t3\\\n", 3, "before the end of the file");
    stops("- --quoting mysql-csv", "a,1\nb,2\nc,\"3\"4\n", 3, "text follows a closing quote");
    stops(
        "- --quoting mysql",
        format!("a\t1\nb\t{}", "xxxxxxxxxxxxxx\\\n".repeat(600_000)),
        2,
        "8 MiB",
    );
}

#[test]
fn an_export_that_is_read_with_no_flag_gets_a_note_that_names_it() {
    let names = |said: String, line: u32, flag: &str| {
        assert!(said.contains(&format!("line {line}")) && said.contains(flag), "{said}");
    };
    for field in [r"first\nsecond", r"\N", r"D:\\data"] {
        for delimiter in ["\t", ",", "|"] {
            let text = format!("k0{delimiter}v0\nk1{delimiter}{field}\n");
            names(gives("-", text, &[("k0", "v0"), ("k1", field)]), 2, "--quoting postgres");
        }
    }
    names(load("-", "k1\tfirst\\\nsecond\nk2\t2\n").unwrap_err(), 1, "--quoting mysql");
    names(load("-", "\"k\",\"\\\"q\\\"\"\n").unwrap_err(), 1, "--quoting mysql-csv");
    names(gives("- --quoting mysql", "k,\"q\"\n", &[("k", "\"q\"")]), 1, "--quoting mysql-csv");
    names(gives("- --quoting postgres", "k,\"q\"\n", &[("k", "\"q\"")]), 1, "--quoting double");
    names(gives("- --quoting mysql", "k\tNULL\n", &[("k", "NULL")]), 1, "--null-text NULL");
    assert_eq!(gives("- --quoting none", "k1\t\\N\n", &[("k1", r"\N")]), "");
    assert_eq!(gives("-", "k1\t$'a\\tb'\n", &[("k1", "a\tb")]).lines().count(), 1);

    let json = r#"{"key":"k","value":"a\\nb"}"#;
    names(gives("-", json, &[("k", r"a\nb")]), 1, "--quoting postgres");
    gives("- --quoting postgres", json, &[("k", "a\nb")]);
}

#[test]
fn the_data_of_a_dump_ends_at_its_marker() {
    let dump = "COPY t FROM stdin;\na\t1\n\\.\n\nb\t2\n";
    assert!(gives("- --quoting postgres --skip 1", dump, &[("a", "1")]).contains("line 3 ends"));
    assert_eq!(gives("- --quoting postgres", "a\t1\n\\.\n", &[("a", "1")]), "");
}

#[test]
fn a_null_is_noted_or_handled_as_asked() {
    let json = "[\"a\",1]\n{\"key\":\"b\",\"value\":null}\n[\"c\",\"null\"]\n";
    let copy = "a\t1\nb\t\\N\nc\tnull\n";
    for (flags, text, spelled, usual) in
        [("-", json, "null", "null"), ("- --quoting postgres", copy, r"\N", "")]
    {
        let with = |value| [("a", "1"), ("b", value), ("c", "null")];
        let notes = gives(flags, text, &with(usual));
        assert!(notes.contains("line 2, nulls") && notes.contains("--on-null"), "{notes}");
        gives(&format!("{flags} --on-null empty"), text, &with(""));
        gives(&format!("{flags} --on-null text"), text, &with(spelled));
        gives(&format!("{flags} --on-null skip"), text, &[("a", "1"), ("c", "null")]);
        stops(&format!("{flags} --on-null stop"), text, 2, "the value is null");
        stops(&format!("{flags} --value-format u8"), text, 2, "--on-null skip");
    }
    stops("- --quoting mysql", "a\t1\n\\N\t2\n", 2, "the key is null");
    gives("- --quoting mysql --on-null skip", "a\t1\n\\N\t2\n", &[("a", "1")]);
    for (flags, null) in [("- --quoting postgres", r"\N"), ("- --null-text NULL", "NULL")] {
        stops(flags, format!("sku\tmenge\nfig\t7\nplum\t9\npear\t{null}\n"), 1, "--header or");
    }
    gives("- --null-text NA --on-null skip", "a,1\nb,NA\n", &[("a", "1")]);
}

#[test]
fn a_header_from_pandas_is_never_loaded_in_silence() {
    let fruit = [("fig", "7"), ("plum", "9")];
    for header in [",0", "\t0", ",menge"] {
        let text = format!("{header}\nfig,7\nplum,9\n").replace(',', &header[..1]);
        stops("-", &text, 1, "--header or --no-header");
        gives("- --header", &text, &fruit);
    }
    gives("-", ",count\nfig,7\nplum,9\n", &fruit);
    stops("-", ",farbe\nfig,a\nplum,b\n", 1, "--header or --no-header");
    for text in ["obst,0\nfig,7\nplum,9\n", "0,1\n5,7\n6,9\n", "0,1\na,x\n", "Größe:,Preis:\n1,2\n"]
    {
        assert!(load("-", text).unwrap().1.contains("pass --header"), "{text}");
    }
}
