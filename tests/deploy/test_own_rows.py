from peer.provision.deployment import prepare
from peer.study.settings import parse


def test_a_sites_rows_name_nothing_from_the_rest_of_the_table(tmp_path):
    kinds = {"north": ["flu"] * 4, "south": ["flu"] * 3 + ["secret"]}
    lines = [f"{site},{kind},{at}.5" for site in kinds for at, kind in enumerate(kinds[site])]
    (table := tmp_path / "all.csv").write_text("\n".join(["site,kind,y", *lines]))
    rows = prepare(parse({"data": str(table), "target": "y", "site": "site"})).rows

    assert rows["north"].rows.features["kind"].levels == ("flu",)
    assert "all.csv" not in rows["north"].source
    south = rows["south"].rows.features["kind"]
    assert [south.levels[code] for code in south.codes] == kinds["south"]
