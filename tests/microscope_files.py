"""Writers of small CZI, LIF, ND2 and OME files, for the real reader libraries to open."""

import struct

import numpy as np
import tifffile
import zarr
from pylibCZIrw import czi

NAMES = ("Phalloidin", "DAPI")
_LIF_AXES = {"X": 1, "Y": 2, "Z": 3, "T": 4, "L": 5}  # L is the emission's wavelength


def write_czi(path, fields, names=NAMES):
    with czi.create_czi(str(path)) as file:
        for scene, field in enumerate(fields):
            for c, plane in enumerate(field):
                file.write(np.atleast_3d(plane), (100 * scene, 0), {"C": c}, scene=scene)
        file.write_metadata(channel_names=dict(enumerate(names)), scale_x=2.5e-7, scale_y=2.5e-7)


def add_to_czi(path, xml=(b"", b""), stamps=()):
    """Replace some text of the metadata, and attach time stamps, as Zeiss's writer cannot."""

    def segment(kind, body):
        return struct.pack("<16sqq", kind, len(body), len(body)) + body

    content = bytearray(path.read_bytes())
    (start,) = struct.unpack_from("<q", content, 92)
    text = content[start + 288 :][: struct.unpack_from("<i", content, start + 32)[0]]
    text = text.replace(*xml)
    struct.pack_into("<q", content, 92, len(content))
    content += segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(text)) + text)
    if len(stamps):
        entry = struct.pack("<2s10xq20x8s80s", b"A1", len(content), b"CZTIMS", b"TimeStamps")
        data = struct.pack(f"<ii{len(stamps)}d", 8 + 8 * len(stamps), len(stamps), *stamps)
        content += segment(b"ZISRAWATTACH", struct.pack("<i12x128s112x", len(data), entry) + data)
        struct.pack_into("<q", content, 104, len(content))
        content += segment(b"ZISRAWATTDIR", struct.pack("<i252x", 1) + entry)
    path.write_bytes(content)


class Lif:
    """Leica's layout: a header of XML, then a block of pixels for each image."""

    def __init__(self):
        self.blocks = []

    def image(self, name, pixels, axes="CYX", dyes=NAMES, attachment="", children=""):
        strides = dict(zip(axes, (pixels := np.ascontiguousarray(pixels)).strides, strict=True))
        count = pixels.shape[axes.index("C")] if "C" in axes else 1
        is_color = axes[-1] == "C"  # stored blue first
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{(3 - c) * is_color}" Min="0" Max="1" '
            f'Resolution="{8 * pixels.itemsize}" NameOfMeasuredQuantity="" Unit="" BitInc="0" '
            f'LUTName="{("Blue", "Green", "Red")[c]}" IsLUTInverted="0" '
            f'BytesInc="{c * strides.get("C", 0)}">'
            + "".join(
                f"<ChannelProperty><Key>DyeName</Key><Value>Leica/{dye}</Value></ChannelProperty>"
                for dye in dyes[c : c + 1]
            )
            + "</ChannelDescription>"
            for c in range(count)
        )
        sides = "".join(
            f'<DimensionDescription DimID="{_LIF_AXES[axis]}" NumberOfElements="{length}" '
            f'Origin="{2.5e-7 * (axis == "L")}" Length="{(length - 1) * 2.5e-7}" Unit="m" '
            f'BitInc="0" BytesInc="{strides[axis]}"/>'
            for axis, length in zip(axes, pixels.shape, strict=True)
            if axis != "C"
        )
        self.blocks.append(pixels.tobytes())
        return (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{sides}</Dimensions></ImageDescription>{attachment}</Image></Data>"
            f'<Memory Size="{pixels.nbytes}" MemoryBlockID="Block{len(self.blocks) - 1}"/>'
            f"<Children>{children}</Children></Element>"
        )

    def save(self, path, *images):
        xml = (
            '<LMSDataContainerHeader Version="2"><Element Name="project"><Children>'
            f"{''.join(images)}</Children></Element></LMSDataContainerHeader>"
        )
        parts = [struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml))]
        parts.append(xml.encode("utf-16-le"))
        for number, block in enumerate(self.blocks):
            parts.append(struct.pack("<IIBQBI", 0x70, 26, 0x2A, len(block), 0x2A, 6))
            parts += [f"Block{number}".encode("utf-16-le"), block]
        path.write_bytes(b"".join(parts))
        return path


def write_lif(path, fields):
    lif = Lif()
    lif.save(path, *(lif.image(f"Series{k}", field) for k, field in enumerate(fields)))


def write_nd2(path, frames, names=NAMES, loop=None):
    """Nikon's layout, from (frames, height, width, components): named chunks, then their map."""

    def packed(name, value):
        label = f"{name}\0".encode("utf-16-le")
        if isinstance(value, dict):
            inner = b"".join(map(packed, value, value.values()))
            size = struct.pack("<IQ", len(value), 14 + len(label) + len(inner))
            kind, body = 11, size + inner + bytes(8 * len(value))
        elif isinstance(value, str):
            kind, body = 8, f"{value}\0".encode("utf-16-le")
        else:
            kind, layout = {bool: (1, "<?"), int: (3, "<I"), float: (6, "<d")}[type(value)]
            body = struct.pack(layout, value)
        return bytes([kind, len(label) // 2]) + label + body

    def chunk(name, data, room=4072):
        return struct.pack(f"<IIQ{room}s", 0x0ABECEDA, room, len(data), name.encode()) + data

    count, height, width, parts = frames.shape
    sizes = {"uiWidth": width, "uiWidthBytes": frames[0, 0].nbytes, "uiHeight": height}
    sizes |= dict.fromkeys(("uiBpcInMemory", "uiBpcSignificant"), 8 * frames.itemsize)
    sizes |= {"uiComp": parts, "uiSequenceCount": count}
    each = {"uiCompCount": parts // len(names), "pFluorescentProbe": {"m_sName": ""}}
    planes = {f"a{k}": each | {"sDescription": name} for k, name in enumerate(names)}
    planes = {"uiCount": len(names), "uiCompCount": parts, "sPlaneNew": planes}
    picture = {"bCalibrated": True, "dCalibration": 0.25, "sPicturePlanes": planes}
    chunks = {
        "ImageAttributesLV!": packed("SLxImageAttributes", sizes),
        "ImageMetadataSeqLV|0!": packed("SLxPictureMetadata", picture),
    }
    chunks |= {"ImageMetadataLV!": packed("SLxExperiment", loop)} if loop else {}
    chunks |= {f"ImageDataSeq|{k}!": bytes(8) + frame.tobytes() for k, frame in enumerate(frames)}
    content, places = chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0" + bytes(58), 32), b""
    for name, data in chunks.items():
        places += name.encode() + struct.pack("<QQ", len(content), len(data))
        content += chunk(name, data)
    places += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    path.write_bytes(content + chunk("ND2 FILEMAP SIGNATURE NAME 0001!", places, 32))


def write_zarr(path, fields, version=3):
    """One image, or a plate with a well of several."""
    root = zarr.open_group(path, mode="w", zarr_format=version)
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    levels = [
        {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 250, 250]}]}
    ]
    notes = {"multiscales": [{"axes": axes, "datasets": levels}]}
    notes["omero"] = {"channels": [{"label": name} for name in NAMES]}
    for number, field in enumerate(fields):
        group = root if len(fields) == 1 else root.require_group(f"A/1/{9 + number}")
        group.attrs.update({"ome": notes} if version == 3 else notes)
        group.create_array("0", data=field)


def write_ome(path, fields, names=NAMES):
    notes = {"axes": "CYX", "Channel": {"Name": names}}
    notes |= {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    with tifffile.TiffWriter(path, ome=True) as file:
        for number, field in enumerate(fields):
            file.write(field, metadata=notes | {"Name": f"Field {number}"})
