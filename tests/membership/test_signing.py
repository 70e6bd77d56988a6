from dataclasses import replace

import pytest

from peer.membership.authority import Authority, issue_network
from peer.membership.credentials import AUTHORITY, OPERATOR, Credentials, Identity, Role, der
from peer.membership.signing import NO_KEYS, Forged, Keyring, Revoked

A, B = Identity(Role.AGENT, "a"), Identity(Role.AGENT, "b")


@pytest.fixture
def keyring_of(tmp_path):
    issue_network(tmp_path, "ab")
    return lambda holder, folder=tmp_path: Keyring("net", Credentials.load(folder, holder))


@pytest.mark.parametrize("signer", [A, OPERATOR, AUTHORITY])
def test_a_signature_holds_for_one_signer_network_study_purpose_and_text(keyring_of, signer):
    signature, checker = keyring_of(signer).sign("approval", b"yes"), keyring_of(B)
    checker.verify(signer, "approval", b"yes", signature)
    for keyring, holder, label, data in [
        (checker, signer, "approval", b"no"),
        (checker, signer, "stop", b"yes"),
        (replace(checker, network="other"), signer, "approval", b"yes"),
        (replace(checker, study="other"), signer, "approval", b"yes"),
        *[(checker, other, "approval", b"yes") for other in {A, B, OPERATOR, AUTHORITY} - {signer}],
    ]:
        with pytest.raises(Forged):
            keyring.verify(holder, label, data, signature)


@pytest.mark.parametrize("signer", [A, AUTHORITY])
def test_another_authoritys_and_damaged_signatures_are_forged(keyring_of, tmp_path, signer):
    issue_network(tmp_path / "other", "ab")
    good, checker = keyring_of(signer).sign("record", b"1"), keyring_of(B)
    bad = [keyring_of(signer, tmp_path / "other").sign("record", b"1"), NO_KEYS.sign("record", b"")]
    bad += [good[:at] for at in range(0, len(good), 37)]
    bad += [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good) - 80)]
    for signature in bad:
        with pytest.raises(Forged):
            checker.verify(signer, "record", b"1", signature)


def test_a_replaced_or_revoked_key_signs_nothing(keyring_of, tmp_path):
    old = keyring_of(A).sign("record", b"1")
    Authority(tmp_path).issue(A)
    new = keyring_of(A)
    checker = replace(keyring_of(B), certificates={A: der(new.credentials.certificate)})
    checker.verify(A, "record", b"1", new.sign("record", b"1"))
    for keyring in (checker, replace(checker, certificates={A: b""})):
        with pytest.raises(Revoked):
            keyring.verify(A, "record", b"1", old)
