import numpy as np
import pandas as pd
import pytest

from errbar.io.reader import open_table

# For each encoding: header names, then cell templates separated by "|".
SAMPLES = {
    "cp1252": (
        ["Température", "Größe", "Año", "Area (m²)", "Price (€)", "Cost (£)", "Città", "T (°C)"],
        [
            "£{}",
            "{} €",
            "¥{}",
            "Málaga|Zürich",
            "£{}|Zürich",
            "£{}|café",
            "men’s|kids",
            "{} µg/m³",
            "{} m³",
        ],
    ),
    "cp1250": (
        ["Wysokość", "młody", "Příjem", "Hőmérséklet"],
        ["Łódź|Kraków", "Plzeň|Brno", "{} zł"],
    ),
    "cp1251": (["Температура", "Цена", "Вес"], ["Москва|Казань", "да|нет"]),
    "cp932": (["温度", "データ"], ["東京|大阪", "男|女"]),
    "gb18030": (["温度", "销售额"], ["北京|上海", "是|否", "北京|Größe"]),
    **{
        encoding: (["Année", "温度"], ["£{}", "a|b"])
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
}
CASES = [
    (encoding, name, templates)
    for encoding, (names, cells) in SAMPLES.items()
    for name, templates in [*((name, "{}") for name in names), *(("x", cell) for cell in cells)]
]


@pytest.mark.parametrize(("encoding", "name", "templates"), CASES)
def test_encoding_is_detected_from_few_characters(tmp_path, encoding, name, templates):
    values = np.random.default_rng(0).uniform(1, 99, 200).round(2)
    cells = [
        template.format(value)
        for template, value in zip(templates.split("|") * 200, values, strict=False)
    ]
    text = pd.DataFrame({name: cells, "y": values}).to_csv(index=False)
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    with open_table(tmp_path / "table.csv", expected=["y"]) as table:
        assert table.names == (name, "y")
        assert pd.concat(table.read_blocks())[name].tolist() == cells
