"""How often each library reads a short table in the encoding that it was saved in.

pip install cchardet chardetng-py charset-normalizer; python -m benchmarks.table_encodings
"""

# ruff: noqa: RUF001
import collections
import contextlib
import importlib
import random
from collections.abc import Callable, Iterator

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.io.table_text import detect_encoding

# The code pages of a language, and words for headers and classes.
LANGUAGES = {
    "German": ("cp1252 cp850 mac-roman", "Länge Größe Höhe Bär Löwe Möwe grün weiß groß klein Käfer Gewicht männlich"),
    "French": ("cp1252 cp850 mac-roman", "durée âge espèce chêne hêtre érable été hiver élevé faible poids garçon"),
    "Spanish": ("cp1252 cp850 mac-roman", "año tamaño sí no está niño pequeño león pájaro peso categoría médico"),
    "Portuguese": ("cp1252 cp850", "não sim maçã limão espécie área médio ótimo péssimo peso duração cão"),
    "Swedish": ("cp1252 cp850", "längd höjd ålder björk gran tall röd grön blå vikt kön älg"),
    "Italian": ("cp1252", "età città sì no qualità caffè più meno peso umidità perù velocità"),
    "English": ("cp1252", "T(°C) d(µm) m² Å cost(€) £ ±1 café naïve Müller low high mass size other"),
    "Czech": ("cp1250 cp852", "délka šířka výška ano ne kočka pes kůň žena muž červená věk"),
    "Polish": ("cp1250 cp852", "długość wysokość płeć tak nie dąb świerk żółty mały duży koń waga"),
    "Turkish": ("cp1254", "ağırlık yaş sınıf evet hayır kuş köpek büyük küçük kadın erkek genişlik"),
    "Russian": ("cp1251 cp866", "длина масса класс да нет медведь лошадь собака кошка дуб сосна возраст"),
    "Greek": ("cp1253", "μήκος βάρος είδος ναι όχι γάτα σκύλος άλογο μικρό μεγάλο ηλικία ύψος"),
    "Hebrew": ("cp1255", "אורך משקל סוג כן לא חתול כלב סוס קטן גדול גיל גובה"),
    "Arabic": ("cp1256", "الطول الوزن النوع نعم لا قطة كلب حصان صغير كبير العمر ذكر"),
    "Japanese": ("cp932", "長さ 重さ 種類 はい いいえ ねこ 犬 馬 男性 女性 年齢 クラス"),
    "Chinese": ("gbk", "长度 重量 类别 是 否 猫 狗 马 正常 异常 年龄 高度"),
    "Korean": ("cp949", "길이 무게 종류 예 아니오 고양이 개 말 남자 여자 나이 정상"),
}
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
TABLES_A_LANGUAGE = 20


def tables() -> Iterator[tuple[str, str, str]]:
    """The kind of encoding, the encoding, and a table of 4 to 60 rows. Half have English headers."""
    generator = random.Random(0)
    for pages, vocabulary in LANGUAGES.values():
        for number in range(TABLES_A_LANGUAGE):
            words = generator.sample(vocabulary.split(), 6)
            header, classes = words[:3] if number % 2 else ["a", "b", "label"], words[3 : generator.choice([5, 6])]
            rows = [
                [f"{generator.uniform(0, 9):.2f}", str(generator.randrange(200)), classes[row % len(classes)]]
                for row in range(generator.choice([4, 12, 60]))
            ]
            text = "".join(map("{}\r\n".format, map(generator.choice(",;\t").join, [header, *rows])))
            windows, *older = pages.split()
            if not text.isascii():
                yield from (("Unicode", encoding, text) for encoding in UNICODE)
                yield "Windows, Western" if windows == "cp1252" else "Windows, others", windows, text
                yield from (("DOS and Mac", encoding, text) for encoding in older)


def candidates() -> dict[str, Callable[[bytes], str]]:
    found = {"cumulantnet": detect_encoding}
    for name in ("chardet", "cchardet", "charset_normalizer", "chardetng_py"):
        with contextlib.suppress(ImportError):
            detect = importlib.import_module(name).detect
            found[name] = lambda content, name=name, detect=detect: (
                detect(content, allow_utf8=True) if name == "chardetng_py" else detect(content)["encoding"]
            )
    return found


def main() -> None:
    cases = list(tables())
    counts = collections.Counter(kind for kind, _, _ in cases)
    for name, detect in candidates().items():
        right: collections.Counter[str] = collections.Counter()
        for kind, encoding, text in cases:
            content = text.encode(encoding)
            with contextlib.suppress(CumulantNetError, LookupError, TypeError, UnicodeError):
                right[kind] += content.decode(detect(content)).lstrip("\ufeff") == text
        print(f"{name:<20}", "   ".join(f"{kind} {right[kind]}/{count}" for kind, count in counts.items()))


if __name__ == "__main__":
    main()
