"""A file of eigenvalues is read rightly, or refused with its line."""

import numpy as np
import pandas as pd
import pytest

import sgdlimit as sl

VALUES = [3, 2, 1.5, 0.5]


def read(tmp_path, text):
    (tmp_path / "e.csv").write_text(text, encoding="utf-8", newline="")
    return sl.Spectrum.of_eigenvalues(tmp_path / "e.csv").values.tolist()


@pytest.mark.parametrize(
    "text",
    [
        pd.Series(VALUES).to_csv(index=False),
        pd.Series(VALUES[::-1]).to_csv(index=False),
        pd.Series(VALUES, name="λ").to_csv(index=False),
        pd.Series(VALUES).to_csv(index=False, header=False),
        str(VALUES),
        str(np.array(VALUES)),
        str(np.array(VALUES)[:, None]),
        "[3.  2.\n 1.5 0.5]",
        "[\n  3,\n  2,\n  1.5,\n  0.5\n]",
        "3,2,1.5,0.5,,\n,,,,,",
        "3; 2; 1.5; .5",
        "3\t2\t1.5\t5E-1",
        '\ufeff"x"\r\n"3"\r\n"2"\r\n"1.5"\r\n"0.5"\r\n',
        "MNIST spectrum (run 2)\n\neigenvalue\n3\n2\n\n1.5\n0.5  # the least\n",
        'Spectrum\n""\nx\n3\n2\n1.5\n0.5',
        "# made with savetxt\n3.0e+00\n2.0e+00\n1.5e+00\n5.0e-01\n",
    ],
)
def test_the_usual_forms_of_a_file_are_read(text, tmp_path):
    assert read(tmp_path, text) == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3\n#N/A\n1", "line 2: '#N/A' is not a number"),
        ("#DIV/0!\n3\n1", "line 1: '#DIV/0!' is not"),
        ("3,#N/A,1", "line 1: '#N/A' is not"),
        ("e = [3, 2,\n1.5, 0.5]", "line 1: 'e = \\[3' is not"),
        ("NA\n3\n2", "line 1: 'NA' is not"),
        ("eigenvalues: 3 2\n1", "line 1"),
        ("x\nabout 3\n2", "line 2: 'about' is not"),
        ("O.5\n3", "line 1: 'O.5' is not"),
        ("1,250.5, 3, 2", "line 1: '1,250.5' is not a number; write decimals"),
        ("1,250.5,3,2", "line 1: a comma could mark thousands"),
        ("3,5\n2,5", "line 2: it must be one row or one column"),
        (str(np.array([[2, 1], [1, 2]])), "not a matrix"),
        ("3;2;1,5", "line 1: '1,5' is not"),
        ("3,,2", "line 1: '' is not"),
        ('x\n3\n""\n2', "line 3: '' is not"),
        ("x\n3\n2 1x\n1", "line 3: '1x' is not a number"),
        ("0\n0.5\n1.5", "line 1: 0 could be a header"),
        ("eigenvalues\n", "no number"),
    ],
)
def test_what_is_not_clear_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_a_npy_file_may_hold_one_eigenvalue(tmp_path):
    np.save(tmp_path / "e.npy", [2.0])
    assert sl.Spectrum.of_eigenvalues(tmp_path / "e.npy").values.tolist() == [2]
